"""What latent attention needs around the attention kernels."""
