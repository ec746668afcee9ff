"""Multi-head latent attention over a paged cache: sliding, dense and sparse."""
