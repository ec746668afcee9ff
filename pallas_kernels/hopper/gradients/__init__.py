"""The delta rule's gradients of q, k, β and the gate on Hopper, from what `delta.sweeps` found."""
