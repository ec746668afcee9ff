"""Mamba-2's gradients within and across chunks on Hopper, in one kernel.

`ssd.backward.within` and `ssd.backward.across` have the maths. Both read x, dy and dS, and memory
bandwidth is their limit. So here each is one warpgroup of a persistent program, and a producer warp
fetches those operands once for both. A *unit* is one chunk of one group, and a *stage* is one tile
of a unit: 64 dims of one head.
"""
