"""Mamba-2 on Hopper."""
