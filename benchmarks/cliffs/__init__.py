"""A sweep of paged and latent attention beside FlashAttention-3."""
