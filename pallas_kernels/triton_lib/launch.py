"""Launches a Pallas kernel through Triton, or in the interpreter where there is no GPU."""

import re
from collections.abc import Callable, Mapping
from typing import Any

import jax
from jax.experimental import pallas as pl

from pallas_kernels.common import versions
from pallas_kernels.common.device import current_device
from pallas_kernels.common.tracing import Ref, tracing_triton
from pallas_kernels.triton_lib import writer
from pallas_kernels.triton_lib.buffer import Buffer
from pallas_kernels.triton_lib.call import call
from pallas_kernels.triton_lib.kernel import origin_of

_UNMARKED = jax.sharding.ManualAxisType()  # In `shard_map`, the caller says how results vary.


def launch(
    kernel: Callable[..., None],
    *,
    name: str,
    inputs: Mapping[str, Any],
    outputs: Mapping[str, Any],
    programs: int,
    warps: int,
    stages: int = 1,
) -> dict[str, Any]:
    """Runs `kernel(program, **inputs, **outputs)`, with every array replaced by a `Buffer`.

    The grid has one axis, since only CUDA's first may pass 65,535. Kernels get its size as a
    Python number: JAX 0.11 can reuse a trace with a stale `pl.num_programs`.

    Args:
        kernel: The body of one program.
        name: The kernel's name in profiles and errors.
        inputs: Pytrees of arrays, by the kernel's parameter names.
        outputs: Pytrees by name too. A `jax.ShapeDtypeStruct` in them is allocated, and an array is
            updated in place.
        programs: The size of the grid.
        warps: The warps in each program.
        stages: How deeply Triton pipelines the loads that feed a loop's products. It takes fewer
            stages if so many do not fit in shared memory.

    Returns:
        The outputs, by name.
    """
    operands, input_tree = jax.tree.flatten(dict(inputs))
    results, output_tree = jax.tree.flatten(dict(outputs))
    allocated = [i for i, r in enumerate(results) if isinstance(r, jax.ShapeDtypeStruct)]
    updated = [i for i in range(len(results)) if i not in allocated]
    arguments = (*operands, *(results[i] for i in updated))

    def body(*refs: Ref) -> None:
        buffers = [Buffer(ref) for ref in refs]
        # The intrinsics and the loops must stay in the jaxpr, even while a user debugs without jit.
        with tracing_triton(), jax.disable_jit(False):
            kernel(
                pl.program_id(0),
                **jax.tree.unflatten(input_tree, buffers[: len(operands)]),
                **jax.tree.unflatten(output_tree, buffers[-len(results) :]),
            )

    interpreted = pl.pallas_call(
        body,
        out_shape=[
            jax.ShapeDtypeStruct(r.shape, r.dtype, manual_axis_type=_UNMARKED) for r in results
        ],
        grid=(programs,),
        input_output_aliases={len(operands) + n: i for n, i in enumerate(updated)},
        interpret=True,
        name=name,
    )
    if not current_device().is_nvidia:
        return dict(jax.tree.unflatten(output_tree, interpreted(*arguments)))

    # For a GPU, the interpreter's call is only traced, for the sake of the kernel's jaxpr.
    equations = versions.equations(jax.make_jaxpr(interpreted)(*arguments))
    jaxpr = next(x.params["jaxpr"] for x in equations if x.primitive.name == "pallas_call")
    read, written = _pointer_names(inputs), _pointer_names(outputs)
    # Pallas gives an updated array two refs, one as an input and one as an output.
    given = read + [written[i] for i in updated]
    parameters = given + [written[i] for i in allocated]
    source = writer.write(name, jaxpr, refs=given + written, parameters=parameters)
    changed, new = call(
        source,
        name=name,
        origin=origin_of(kernel),
        inputs=operands,
        updated=arguments[len(operands) :],
        allocated=[results[i] for i in allocated],
        programs=programs,
        warps=warps,
        stages=stages,
    )
    found = dict(zip(updated + allocated, changed + new, strict=True))
    return dict(jax.tree.unflatten(output_tree, [found[i] for i in range(len(results))]))


def _pointer_names(arrays: Mapping[str, Any]) -> list[str]:
    """Returns a name for each leaf, such as `inputs_q_ptr`."""
    paths = (jax.tree_util.keystr(path) for path, _ in jax.tree.leaves_with_path(dict(arrays)))
    return ["_".join([*re.findall(r"\w+", path), "ptr"]) for path in paths]
