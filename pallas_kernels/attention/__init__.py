"""Flash attention over packed or paged keys."""
