"""Launch a warp-specialised kernel: one warpgroup fetches tiles, and others multiply them."""

import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.typing import DTypeLike

from pallas_kernels.device import current_device
from pallas_kernels.hopper.rehearsal import rehearse
from pallas_kernels.launch import Ref, tracing_kernel
from pallas_kernels.tiles import Index

CONSUMERS = 2
STRIP = 64
SWIZZLE = (plgpu.SwizzleTransform(128),)  # type: ignore[abstract]
REGISTERS = 512  # A core's, for each thread of a warpgroup.


def operand(slots: int, rows: tuple[int, ...], width: int, dtype: DTypeLike) -> Any:
    """Shared memory for 16-bit matrices that the tensor cores read, each `[strips, *rows, 64]`.

    Mosaic's own tiling would copy only from rows that are multiples of 8.
    """
    return plgpu.SMEM((slots, width // STRIP, *rows, STRIP), dtype, transforms=SWIZZLE)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Ring:
    """Slots that the producer fills and the consumers read. Item n takes slot n mod `size`."""

    buffers: Any
    full: Ref
    empty: Ref
    size: int = dataclasses.field(metadata={"static": True})

    @classmethod
    def of(cls, buffers: Any, size: int, copies: int, readers: int = CONSUMERS) -> "Ring":
        """A slot is full after so many copies, and the producer's `publish`."""
        full = plgpu.Barrier(num_arrivals=copies + 1, num_barriers=size)
        return cls(buffers, full, plgpu.Barrier(num_arrivals=readers, num_barriers=size), size)

    def slot(self, n: Array) -> Array:
        return lax.rem(n, jnp.int32(self.size))

    def reserve(self, n: Array) -> Array:
        slot = self.slot(n)
        pl.when(n >= self.size)(lambda: plgpu.barrier_wait(self.empty.at[slot]))
        return slot

    def copy(self, slot: Index, source: Ref, target: Ref) -> None:
        """Elements outside the source's array arrive as zeros."""
        plgpu.copy_gmem_to_smem(source, target, self.full.at[slot])

    def copy_strips(
        self, slot: Index, array: Ref, rows: tuple[Any, ...], column: Index, target: Ref
    ) -> None:
        """Fills an operand from `array[*rows, column:]`, in a copy for each strip."""
        for strip in range(target.shape[0]):
            source = array.at[(*rows, pl.ds(column + strip * STRIP, STRIP))]
            self.copy(slot, source, target.at[strip])

    def publish(self, slot: Index) -> None:
        """Call it after storing anything else into the slot."""
        plgpu.barrier_arrive(self.full.at[slot])

    def drain(self, count: Array) -> None:
        """The producer's last call, after so many items."""
        for i in range(self.size):
            self.reserve(count + i)

    def wait(self, slot: Index) -> None:
        plgpu.barrier_wait(self.full.at[slot])

    def release(self, slot: Index) -> None:
        plgpu.barrier_arrive(self.empty.at[slot])


class Role(NamedTuple):
    """Some warpgroups, which each call `run(program, its number among them, shared, **refs)`."""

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
    shared: Any,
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
    scratch, shared_tree = jax.tree.flatten(shared)
    results, output_tree = jax.tree.flatten(dict(outputs))
    fresh = [x for x in results if isinstance(x, jax.ShapeDtypeStruct)]

    def merged(new: Sequence[Any], updated: Sequence[Any]) -> dict[str, Any]:
        sources = iter(updated), iter(new)
        leaves = (next(sources[isinstance(x, jax.ShapeDtypeStruct)]) for x in results)
        return dict(jax.tree.unflatten(output_tree, leaves))

    def body(updated: list[Ref], *refs: Ref) -> None:
        named = jax.tree.unflatten(input_tree, refs[: len(operands)])
        named |= merged(refs[len(operands) :], updated)
        memory = jax.tree.unflatten(shared_tree, refs[len(operands) + len(fresh) :])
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

        with tracing_kernel(None if interpret else "mosaic"):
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
