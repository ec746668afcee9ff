"""The calls of each family, at any size."""
