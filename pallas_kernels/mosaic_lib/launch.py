"""Launches a warp-specialised kernel: one warpgroup fetches data, and others multiply it."""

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

# An SM has 65,536 registers and a warpgroup 128 threads, so the registers for each thread of all a
# program's warpgroups may add up to this.
REGISTERS = 512


class Role(NamedTuple):
    """A job in a kernel, and the warpgroups that do it.

    Attributes:
        run: Each warpgroup calls `run(program, its number within the role, smem, **refs)`.
        warpgroups: How many warpgroups have the role.
        registers: The registers that each of their threads may use, as set by `setmaxnreg`.
    """

    run: Callable[..., None]
    warpgroups: int
    registers: int


def in_one_warp(*bodies: Callable[[], None], others: Callable[[Array], None] | None = None) -> None:
    """Runs each of the bodies in one warp of the warpgroup, side by side.

    Each warp that is left calls any `others` with its number among them.
    """

    def run(warp: Array) -> None:
        for number, body in enumerate(bodies):
            pl.when(warp == number)(body)
        if others is not None:
            pl.when(warp >= len(bodies))(lambda: others(warp - len(bodies)))

    plgpu.warp_map(run)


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
    """Runs the roles side by side in every program, and returns the outputs by name.

    Nothing orders the accesses to smem but the kernel's own barriers.

    Args:
        roles: They take a program's warpgroups in this order.
        name: The kernel's name in profiles.
        inputs: Pytrees of arrays, by the roles' parameter names. They stay in gmem.
        outputs: More pytrees. A `jax.ShapeDtypeStruct` is allocated; an array is updated in place.
        smem: A pytree of buffers and mbarriers, which each role receives as refs.
        programs: The size of the grid.
        cluster: The programs in a thread block cluster. They have consecutive numbers.
    """
    warpgroups = sum(role.warpgroups for role in roles)
    clustered: dict[str, Any] = {"cluster": (cluster,), "cluster_names": ("member",)}
    interpret = not current_device().is_nvidia
    operands, input_tree = jax.tree.flatten(dict(inputs))
    scratch, smem_tree = jax.tree.flatten(smem)
    results, output_tree = jax.tree.flatten(dict(outputs))
    fresh = [x for x in results if isinstance(x, jax.ShapeDtypeStruct)]

    def merged(new: Sequence[Any], updated: Sequence[Any]) -> dict[str, Any]:
        """Puts the allocated outputs and the updated ones back into the tree of `outputs`."""
        news, updates = iter(new), iter(updated)
        leaves = (next(news if isinstance(x, jax.ShapeDtypeStruct) else updates) for x in results)
        return dict(jax.tree.unflatten(output_tree, leaves))

    def body(updated: list[Ref], *refs: Ref) -> None:
        named = jax.tree.unflatten(input_tree, refs[: len(operands)])
        named |= merged(refs[len(operands) :], updated)
        memory = jax.tree.unflatten(smem_tree, refs[len(operands) + len(fresh) :])
        program, group = lax.axis_index("program"), lax.axis_index("warpgroup")
        if cluster > 1:
            program = program * cluster + lax.axis_index("member")

        def dispatch(first: int, role: Role, *others: Role) -> None:
            """Branches to this warpgroup's role. `role` starts at warpgroup number `first`."""

            def run_role() -> None:
                if warpgroups > 2:  # Fewer already have as many registers as a thread can name.
                    action: Any = (
                        "increase" if role.registers > REGISTERS // warpgroups else "decrease"
                    )
                    plgpu.set_max_registers(role.registers, action=action)
                role.run(program, group - first, memory, **named)

            end = first + role.warpgroups
            if others:
                lax.cond(group < end, run_role, lambda: dispatch(end, *others))
            else:
                run_role()

        with tracing_mosaic(None if interpret else elementwise):
            dispatch(0, *roles)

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
            fresh_refs, updated_refs = state
            for ref, value in zip(fresh_refs, run(operands, updated_refs), strict=True):
                ref[...] = value

        # Without the barriers, XLA would hand a kernel in a `lax.scan` slices of the stacked
        # arrays, and forget which of them alias.
        state = [lax.empty(x.shape, x.dtype) for x in fresh], lax.optimization_barrier(updated)
        return lax.optimization_barrier(pl.run_state(apply)(state))

    updated = [x for x in results if not isinstance(x, jax.ShapeDtypeStruct)]
    if not interpret:
        rehearse(name, call, operands, updated)
    return merged(*call(operands, updated))
