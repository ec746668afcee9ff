"""The route from a Pallas kernel to the GPU: its jaxpr is written out as Triton source.

A kernel's author uses `launch`, and the masked loads and stores of `tiles`. Below those, `writer`
turns a jaxpr into source, with the rules of `primitives`. `compiler` has jax-triton compile that
source, and `call` launches it, as it does kernels that are written in Triton. `common.intrinsics`
has the operations that Pallas lacks.
"""
