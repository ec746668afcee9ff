"""The derivative of attention over packed keys. `gradients` launches its kernels."""
