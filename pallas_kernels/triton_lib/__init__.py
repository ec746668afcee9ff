"""The route from a Pallas kernel to the GPU: its jaxpr is written out as Triton source.

`intrinsics` has the operations that Pallas lacks. `writer` turns a jaxpr into source, with the
rules of `primitives`. `compiler` has jax-triton compile that source, and `call` launches it.
"""
