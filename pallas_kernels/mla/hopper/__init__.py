"""Latent attention on Hopper, for decode and for sparse MLA. Start reading at `kernel`."""
