"""The delta rule's gradients of q, k, β and the gate on Hopper, from what the two scans found."""
