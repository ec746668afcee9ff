"""A small serving job on public names only, which `python -m recurrent_jax` runs."""
