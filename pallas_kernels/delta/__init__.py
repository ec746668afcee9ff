"""The gated delta rule: Gated DeltaNet (arXiv:2412.06464) and KDA (Kimi Linear, arXiv:2510.26692).

Gated DeltaNet has a *scalar* gate, one for each head. KDA has a gate for each channel of a key.

`inputs` gives the recurrence, and `backends` lists its kernels. `step` is one token, for decode and
verify. A prefill takes two kernels, `prepare` and `prefill`, or one in `hopper`. `backward` has the
gradients.
"""
