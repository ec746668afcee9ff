"""Kernels for Hopper, on Mosaic GPU. Importing a module here imports Mosaic."""
