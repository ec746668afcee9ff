"""Attention's backward pass on Hopper, in the terms of `attention.backward.gradients`.

One kernel serves the queries and the keys, with their parts exchanged. A program *holds* a tile of
128 rows of one side, and *streams* blocks of the other past it:

    pass    holds    streams    scores    and adds up
    "q"     Q, dO    K, V       Q·Kᵀ      dQ += dS·K
    "kv"    K, V     Q, dO      K·Qᵀ      dK += dSᵀ·Q  and  dV += Pᵀ·dO

Of each pair, the first makes the scores and the second dP. Where dK and dV do not fit in registers
together, they get the passes "k" and "v". Each gradient is summed in one warpgroup's registers, so
it repeats bit for bit.

The kernel is persistent. The `producer` warp claims tiles and fetches their operands by TMA, and
each of two `consumer` warpgroups takes 64 of a tile's rows.
"""
