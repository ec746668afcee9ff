"""Attention for many queries on Hopper, in a persistent kernel whose two consumers take turns."""
