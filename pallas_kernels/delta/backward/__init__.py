"""The derivative of the delta rule. `gradients` launches its kernels."""
