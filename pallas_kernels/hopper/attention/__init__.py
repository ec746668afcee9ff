"""Attention for many queries, in a persistent kernel whose two consumers take turns."""
