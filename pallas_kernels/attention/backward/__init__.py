"""The vjp of attention over packed keys. `gradients` launches its kernels."""
