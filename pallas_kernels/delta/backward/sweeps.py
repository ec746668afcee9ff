"""The two scans of the delta rule's backward pass, in the terms of `delta.prefill`.

The first repeats the forward scan, for the errors E. The second carries the state's cotangent D
from a request's end to its start:

    dE = scale·scoresᵀ dO + (β·k̂·exp(Γ_last − Γ)) Dᵀ
    dV = (I + M)⁻ᵀ dE
    D ← D·diag(exp Γ_last) + scale·dOᵀ (q̂·exp Γ) − dVᵀ (k̂·exp Γ)

E and dV do not depend on where chunks end. So S and D are saved only around *blocks* of one or more
chunks, from which the other gradients are then found. Both scans have the prefill's grid and
pieces.
"""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.experimental import pallas as pl

from pallas_kernels.batch.schedule import for_each
from pallas_kernels.batch.table import Batch
from pallas_kernels.common.indexing import cdiv, divide
from pallas_kernels.common.maths import dot
from pallas_kernels.common.tracing import Ref
from pallas_kernels.delta.backward.blocks import Swept
from pallas_kernels.delta.chunks import Chunking, Prepared
from pallas_kernels.delta.inputs import DeltaInputs, Rule
from pallas_kernels.delta.prepare import prepare
from pallas_kernels.delta.scan import PreparedChunk, Scan, ScanTiling, scan_grid
from pallas_kernels.delta.summary import cut_for_scan, summarise
from pallas_kernels.recurrence.split.join import Effects, Split, join
from pallas_kernels.recurrence.split.pieces import (
    BACKWARDS,
    BOTH_WAYS,
    Pieces,
    count_spans,
    find_span,
    most_spans,
)
from pallas_kernels.recurrence.state_grid import StateGrid, Tile
from pallas_kernels.triton_lib.launch import launch
from pallas_kernels.triton_lib.tiles import fill_rows, load, store


def sweep(
    inputs: DeltaInputs,
    initial: Array,
    batch: Batch,
    cotangents: tuple[Array, Array],
    rule: Rule,
    *,
    tiling: ScanTiling,
    block_tokens: int,
) -> tuple[Swept, Array]:
    """Prepares the chunks again, and runs both scans, as `Passes.sweep`."""
    d_output, d_final = cotangents
    chunks, blocks = (Chunking(size, shifts=False) for size in (tiling.chunk, block_tokens))
    prepared = prepare(inputs, batch, chunks, rule)
    sweeps = _Sweeps(_Refs(inputs, batch, prepared), chunks, blocks, rule, tiling)
    split = d_split = Split()
    if pieces := cut_for_scan(inputs, batch):
        effects = summarise(inputs, prepared, initial, batch, chunks, tiling, pieces, BOTH_WAYS)
        split = join(effects, initial, batch, pieces, wide=rule.wide)
        d_effects = effects._replace(states=sweeps.summarise(d_output, d_final, pieces))
        d_split = join(d_effects, d_final, batch.backwards, pieces, backwards=True, wide=rule.wide)
    error, entering = sweeps.forwards(initial, split)
    d_v, d_leaving, d_initial = sweeps.backwards(d_output, d_final, d_split)
    return Swept(d_output, d_v, error, entering, d_leaving), d_initial


class _Refs(NamedTuple):
    """What every scan reads."""

    inputs: DeltaInputs
    batch: Batch
    prepared: Prepared


@dataclasses.dataclass(frozen=True)
class _Sweeps:
    """Launches each scan over the same prepared `chunks`."""

    arrays: _Refs
    chunks: Chunking
    blocks: Chunking
    rule: Rule
    tiling: ScanTiling

    def forwards(self, initial: Array, split: Split) -> tuple[Array, Array]:
        """Returns E, and the state that enters each block."""
        grid = scan_grid(initial, most_spans(self.arrays.batch, split.pieces), self.tiling)
        dtype = self.arrays.inputs.v.dtype

        def kernel(
            program: Array, refs: _Refs, initial: Ref, split: Split, errors: Ref, saved: Ref
        ) -> None:
            worker, tile = grid.locate(program, least_columns=16)
            (head, dims, _), batch = tile, refs.batch
            spans = count_spans(batch, split.pieces)

            def run(item: Array) -> None:
                own = find_span(batch, split.pieces, spans, item)
                request, start, end = own[:3]
                first_item = self.blocks.first_item(batch, request)

                def advance(chunk: PreparedChunk, state: Array) -> Array:
                    entering = state.astype(dtype)
                    block, place = self._block(chunk)
                    pl.when(place == 0)(
                        lambda: store(saved, first_item + block, *tile, value=entering)
                    )
                    error = chunk.error(entering, load(refs.inputs.v, chunk.rows, head, dims))
                    store(errors, chunk.rows, head, dims, value=error.astype(dtype).T)
                    return state * chunk.decay + chunk.k_last.write(error)

                @pl.when(start < end)
                def _() -> None:
                    state = split.load_state(batch, own, initial, tile)
                    self._scan(refs, request, tile).run(advance, state, (start, end))

            for_each(worker, grid.workers, spans, run)

        inputs, (errors, saved) = {"initial": initial, "split": split}, self._shapes()
        out = self._launch(kernel, "delta_replay", grid, inputs, {"errors": errors, "saved": saved})
        return out["errors"], out["saved"]

    def backwards(
        self, d_output: Array, d_final: Array, split: Split
    ) -> tuple[Array, Array, Array]:
        """Returns dV, and the cotangents of each block's leaving state and of the initial state."""
        grid = scan_grid(d_final, most_spans(self.arrays.batch, split.pieces), self.tiling)

        def kernel(
            program: Array,
            refs: _Refs,
            d_output: Ref,
            split: Split,
            d_v: Ref,
            saved: Ref,
            d_states: Ref,
        ) -> None:
            worker, tile = grid.locate(program, least_columns=16)
            (head, dims, _), batch = tile, refs.batch
            spans = count_spans(batch, split.pieces)

            def run(item: Array) -> None:
                own = find_span(batch, split.pieces, spans, item)
                request, start, end = own[:3]
                first_item = self.blocks.first_item(batch, request)
                last = cdiv(end - batch.rows(request)[0], self.chunks.size) - 1

                def retreat(chunk: PreparedChunk, d_state: Array) -> Array:
                    block, place = self._block(chunk)
                    ends_block = (place == self._chunks_per_block - 1) | (chunk.number == last)
                    pl.when(ends_block)(
                        lambda: store(
                            saved, first_item + block, *tile, value=d_state.astype(saved.dtype)
                        )
                    )
                    d_values, d_state = self._retreat(chunk, d_state, d_output, tile)
                    store(d_v, chunk.rows, head, dims, value=d_values.astype(d_v.dtype).T)
                    return d_state

                @pl.when(start < end)
                def _() -> None:
                    d_state = split.load_state(batch.backwards, own, d_states, tile)
                    scan = self._scan(refs, request, tile)
                    d_state = scan.run(retreat, d_state, (start, end), backwards=True)
                    d_states.finish_reads()
                    store(
                        d_states,
                        batch.backwards.slots(request).target,
                        *tile,
                        value=d_state,
                        where=own.is_first(batch),
                    )

            for_each(worker, grid.workers, spans, run)
            fill_rows(d_v, batch.tokens, len(d_v), head, dims, worker=worker, workers=grid.workers)

        inputs, (d_v, saved) = {"d_output": d_output, "split": split}, self._shapes()
        outputs = {"d_v": d_v, "saved": saved, "d_states": d_final}
        out = self._launch(kernel, "delta_reverse", grid, inputs, outputs)
        return out["d_v"], out["saved"], out["d_states"]

    def summarise(self, d_output: Array, d_final: Array, pieces: Pieces) -> Array:
        """Returns each piece's Z for `backwards`."""
        grid = dataclasses.replace(scan_grid(d_final, 1, self.tiling), workers=pieces.most)

        def kernel(program: Array, refs: _Refs, d_output: Ref, pieces: Pieces, states: Ref) -> None:
            piece, tile = grid.locate(program, least_columns=16)
            request, start, end = pieces.summarised(refs.batch, piece, BACKWARDS)[:3]

            def retreat(chunk: PreparedChunk, d_state: Array) -> Array:
                return self._retreat(chunk, d_state, d_output, tile)[1]

            @pl.when(start < end)
            def _() -> None:
                zeros = jnp.zeros([len(axis.index) for axis in tile[1:]], jnp.float32)
                d_state = self._scan(refs, request, tile).run(
                    retreat, zeros, (start, end), backwards=True
                )
                store(states, piece, *tile, value=d_state)

        inputs = {"d_output": d_output, "pieces": pieces}
        outputs = {"states": Effects.of(pieces, d_final, is_scalar=False).states}
        return jnp.asarray(
            self._launch(kernel, "delta_reverse_summary", grid, inputs, outputs)["states"]
        )

    def _retreat(
        self, chunk: PreparedChunk, d_state: Array, d_output: Ref, tile: Tile
    ) -> tuple[Array, Array]:
        """Returns a chunk's dVᵀ, and the cotangent of the state that enters it."""
        dtype, scale = d_output.dtype, self.rule.scale
        d_o = load(d_output, chunk.rows, *tile[:2]).T
        d_error = chunk.k_last.read(d_state.astype(dtype)) + scale * dot(d_o, chunk.scores)
        d_v = dot(d_error.astype(dtype), chunk.solve)
        d_state = d_state * chunk.decay + chunk.q.write(scale * d_o.astype(jnp.float32))
        return d_v, d_state + chunk.k.write(-d_v)

    def _scan(self, refs: _Refs, request: Array, tile: Tile) -> Scan:
        return Scan(refs.inputs, refs.prepared, refs.batch, self.chunks, request, tile)

    @property
    def _chunks_per_block(self) -> int:
        return self.blocks.size // self.chunks.size

    def _block(self, chunk: PreparedChunk) -> tuple[Array, Array]:
        """Returns which of its request's blocks a chunk is in, and its place there."""
        return divide(chunk.number, self._chunks_per_block)

    def _shapes(self) -> list[jax.ShapeDtypeStruct]:
        """Declares E or dV, which are shaped as v; and S or D, a state for each block."""
        inputs, batch, _ = self.arrays
        v = inputs.v
        states = self.blocks.capacity(batch, len(v)), *v.shape[1:], inputs.k.shape[-1]
        return [jax.ShapeDtypeStruct(shape, v.dtype) for shape in (v.shape, states)]

    def _launch(
        self,
        kernel: Callable[..., None],
        name: str,
        grid: StateGrid,
        inputs: dict[str, Any],
        outputs: dict[str, Any],
    ) -> dict[str, Any]:
        return launch(
            kernel,
            name=name,
            inputs={"refs": self.arrays} | inputs,
            outputs=outputs,
            programs=grid.programs,
            warps=self.tiling.warps,
            stages=self.tiling.stages,
        )
