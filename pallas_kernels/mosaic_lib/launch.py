"""Launch a warp-specialised kernel: one warpgroup fetches tiles, and others multiply them."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels.common.device import current_device
from pallas_kernels.common.tracing import Ref, tracing_mosaic
from pallas_kernels.mosaic_lib.ptx import elementwise
from pallas_kernels.mosaic_lib.rehearsal import rehearse

REGISTERS = 512  # An SM's, for each thread of a warpgroup.


class Role(NamedTuple):
    """Some warpgroups, which each call `run(program, its number among them, smem, **refs)`."""

    run: Callable[..., None]
    warpgroups: int
    registers: int


def in_one_warp(body: Callable[[], None]) -> None:
    plgpu.warp_map(lambda warp: pl.when(warp == 0)(body))


def launch(
    roles: Sequence[Role],
    *,
    name: str,
    inputs: Mapping[str, Any],
    outputs: Mapping[str, Any],
    smem: Any,
    programs: int,
    cluster: int = 1,
) -> dict[str, Any]:
    """Runs the roles side by side. Programs that share a cluster have consecutive numbers.

    Inputs and outputs are as for the other `launch`, and stay in global memory. Nothing orders the
    accesses to shared memory but the kernel's own barriers.
    """
    warpgroups = sum(role.warpgroups for role in roles)
    clustered: dict[str, Any] = {"cluster": (cluster,), "cluster_names": ("member",)}
    interpret = not current_device().is_nvidia
    operands, input_tree = jax.tree.flatten(dict(inputs))
    scratch, smem_tree = jax.tree.flatten(smem)
    results, output_tree = jax.tree.flatten(dict(outputs))
    fresh = [x for x in results if isinstance(x, jax.ShapeDtypeStruct)]

    def merged(new: Sequence[Any], updated: Sequence[Any]) -> dict[str, Any]:
        sources = iter(updated), iter(new)
        leaves = (next(sources[isinstance(x, jax.ShapeDtypeStruct)]) for x in results)
        return dict(jax.tree.unflatten(output_tree, leaves))

    def body(updated: list[Ref], *refs: Ref) -> None:
        named = jax.tree.unflatten(input_tree, refs[: len(operands)])
        named |= merged(refs[len(operands) :], updated)
        memory = jax.tree.unflatten(smem_tree, refs[len(operands) + len(fresh) :])
        program, group = lax.axis_index("program"), lax.axis_index("warpgroup")
        if cluster > 1:
            program = program * cluster + lax.axis_index("member")

        def play(first: int, role: Role, *others: Role) -> None:
            def own() -> None:
                more = role.registers > REGISTERS // warpgroups
                plgpu.set_max_registers(role.registers, action="increase" if more else "decrease")
                role.run(program, group - first, memory, **named)

            end = first + role.warpgroups
            lax.cond(group < end, own, lambda: play(end, *others)) if others else own()

        with tracing_mosaic(None if interpret else elementwise):
            play(0, *roles)

    def run(operands: list[Array], updated: list[Ref]) -> Any:
        return plgpu.kernel(
            functools.partial(body, updated),
            out_type=fresh,
            scratch_types=scratch,
            grid=(programs // cluster,),
            grid_names=("program",),
            num_threads=warpgroups,
            thread_name="warpgroup",
            kernel_name=name,
            interpret=plgpu.InterpretGPUParams() if interpret else None,
            compiler_params=plgpu.CompilerParams(
                approx_math=True,
                unsafe_no_auto_barriers=True,
                reduction_scratch_bytes=0,
                lowering_semantics=plgpu.LoweringSemantics.Lane,
            ),
            **(clustered if cluster > 1 else {}),
        )(*operands)

    def call(operands: list[Array], updated: list[Array]) -> Any:
        def apply(state: tuple[list[Ref], list[Ref]]) -> None:
            for ref, value in zip(state[0], run(operands, state[1]), strict=True):
                ref[...] = value

        # In a scan XLA would hand the kernel slices of the stacks, and forget which alias.
        state = [lax.empty(x.shape, x.dtype) for x in fresh], lax.optimization_barrier(updated)
        return lax.optimization_barrier(pl.run_state(apply)(state))

    updated = [x for x in results if not isinstance(x, jax.ShapeDtypeStruct)]
    if not interpret:
        rehearse(name, call, operands, updated)
    return merged(*call(operands, updated))
