"""Spreads a long request over the GPU, exactly, whatever its gates are.

A recurrence is linear in its state. So any run of tokens has an *effect*, S ↦ S·Φ + Z, where Φ is
its transition and Z is the state that it leaves if it starts from zero. A split scan has four
steps:

  1. `pieces` cuts the requests that would leave SMs idle, from their true lengths.
  2. A family's *summary* kernel finds the effects of all the pieces side by side.
  3. `join` applies those in turn, which gives the state that enters each piece.
  4. The family's own scan runs the pieces side by side, among the requests that are whole.

If no request is cut, the second and third kernels end at once. The cotangent of a state goes
backwards through the same pieces, by the transposes of the same transitions.
"""
