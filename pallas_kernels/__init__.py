"""GPU kernels and their launchers, on plain arrays.

This package is the implementation of `recurrent_jax`, which checks every argument before it gets
here. It has no public interface of its own.
"""
