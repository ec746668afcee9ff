"""The delta rule's backward pass on Hopper.

`sweeps` runs the two scans. From what they found, one kernel gives the gradients of q, k, β and the
gate: `kernel` launches the `producer` and the `consumer`s, which share the buffers of `smem` and
walk the same `schedule`. `gates` holds all that differs between the kinds of gate.
"""
