"""The vjp of the Mamba-2 recurrence. `gradients` launches its kernels.

The formulas use the notation of `ssd.chunk`, and dv stands for the cotangent of v.
"""
