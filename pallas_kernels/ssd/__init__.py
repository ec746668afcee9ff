"""Mamba-2 SSD kernels."""
