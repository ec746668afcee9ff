"""The delta rule's gradients of q, k, β and the gate on Hopper, from what the two scans found.

`kernel` launches the `producer` and the `consumer`s, which share the buffers of `smem` and walk the
same `schedule`. `gates` holds all that differs between a scalar gate and one for each channel.
"""
