"""Continuous batching, a prefix cache and n-gram speculation, on public names only."""
