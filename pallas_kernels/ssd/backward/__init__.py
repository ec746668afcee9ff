"""The derivative of the Mamba-2 recurrence. `gradients` launches its kernels."""
