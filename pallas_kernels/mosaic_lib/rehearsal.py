"""Finds out while tracing whether an untested JAX can build a Mosaic kernel.

A failure would otherwise come when the user's whole program is lowered or compiled, which is too
late for `backend="auto"` to take another kernel.
"""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jax

from pallas_kernels.common import versions
from pallas_kernels.common.device import current_device


def rehearse(name: str, call: Callable[..., Any], *arrays: Any) -> None:
    """Lowers `call` alone, and compiles it too if the GPU is here. A tested JAX skips this.

    Raises:
        NotImplementedError: If the kernel does not build.
    """
    if not versions.is_untested_jax():
        return
    shapes = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype), arrays)
    default, named = jax.config.jax_default_device, jax.sharding.get_abstract_mesh().abstract_device
    target = current_device()

    def build() -> None:
        with jax.default_device(default):
            if current_device() == target:
                jax.jit(call).lower(*shapes).compile()
                return
        with jax.sharding.use_abstract_mesh(
            jax.sharding.AbstractMesh((), (), abstract_device=named)
        ):
            jax.jit(call).trace(*shapes).lower(lowering_platforms=("cuda",))

    try:
        # A new thread has none of the caller's traces or meshes.
        with ThreadPoolExecutor(1) as thread:
            thread.submit(build).result()
    except Exception as error:
        raise NotImplementedError(f"{name} does not build: {error!r}") from error
