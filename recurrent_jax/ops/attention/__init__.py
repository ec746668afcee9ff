"""Attention with a sliding window, and its paged cache."""
