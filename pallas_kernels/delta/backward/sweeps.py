"""The two scans of the delta rule's backward pass, in the terms of `delta.prefill`.

The first repeats the forward scan, for the errors E. The second carries the state's cotangent D
from a request's end to its start:

    dE = scale·scoresᵀ dO + (β·k̂·exp(Γ_last − Γ)) Dᵀ
    dV = (I + M)⁻ᵀ dE
    D ← D·diag(exp Γ_last) + scale·dOᵀ (q̂·exp Γ) − dVᵀ (k̂·exp Γ)

E and dV do not depend on where chunks end. So S and D are saved only around *blocks* of one or more
chunks, from which the other gradients are then found. Both scans have the prefill's grid.
"""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.experimental import pallas as pl

from pallas_kernels.batch.schedule import for_each
from pallas_kernels.batch.table import Batch
from pallas_kernels.common.indexing import cdiv, divide
from pallas_kernels.common.maths import dot
from pallas_kernels.common.tracing import Ref
from pallas_kernels.delta.chunks import Chunking, Prepared
from pallas_kernels.delta.inputs import DeltaInputs, Rule
from pallas_kernels.delta.scan import PreparedChunk, Scan, ScanTiling, scan_grid
from pallas_kernels.triton_lib.launch import launch
from pallas_kernels.triton_lib.tiles import fill_rows, load, load_f32, store


@dataclasses.dataclass(frozen=True)
class Sweeps:
    """Launches either scan over the same prepared `chunks`. Request i has row i of the states."""

    inputs: DeltaInputs
    batch: Batch
    prepared: Prepared
    chunks: Chunking
    blocks: Chunking
    rule: Rule

    def forwards(self, initial: Array, tiling: ScanTiling) -> tuple[Array, Array]:
        """Returns E, and the state that enters each block."""
        grid = scan_grid(initial, self.batch, tiling)
        dtype = self.inputs.v.dtype

        def kernel(
            program: Array,
            inputs: DeltaInputs,
            batch: Batch,
            prepared: Prepared,
            initial: Ref,
            rows: Ref,
            saved: Ref,
        ) -> None:
            worker, tile = grid.locate(program, least_columns=16)
            head, dims, _ = tile

            def run(request: Array) -> None:
                first_item = self.blocks.first_item(batch, request)

                def advance(chunk: PreparedChunk, state: Array) -> Array:
                    entering = state.astype(dtype)
                    block, place = self._block(chunk)
                    pl.when(place == 0)(
                        lambda: store(saved, first_item + block, *tile, value=entering)
                    )
                    error = chunk.error(entering, load(inputs.v, chunk.rows, head, dims))
                    store(rows, chunk.rows, head, dims, value=error.astype(dtype).T)
                    return state * chunk.decay + chunk.k_last.write(error)

                scan = Scan(inputs, prepared, batch, self.chunks, request, tile)
                scan.run(advance, load_f32(initial, request, *tile), batch.rows(request))

            for_each(worker, grid.workers, batch.count, run)

        out = self._launch(kernel, "delta_replay", grid.programs, tiling, {"initial": initial}, {})
        return out["rows"], out["saved"]

    def backwards(
        self, d_output: Array, d_final: Array, tiling: ScanTiling
    ) -> tuple[Array, Array, Array]:
        """Returns dV, and the cotangents of each block's leaving state and of the initial state."""
        grid = scan_grid(d_final, self.batch, tiling)
        dtype = self.inputs.v.dtype

        def kernel(
            program: Array,
            inputs: DeltaInputs,
            batch: Batch,
            prepared: Prepared,
            d_output: Ref,
            d_final: Ref,
            rows: Ref,
            saved: Ref,
            d_initial: Ref,
        ) -> None:
            worker, tile = grid.locate(program, least_columns=16)
            head, dims, _ = tile

            def run(request: Array) -> None:
                start, end = batch.rows(request)
                first_item = self.blocks.first_item(batch, request)
                last = cdiv(end - start, self.chunks.size) - 1

                def retreat(chunk: PreparedChunk, d_state: Array) -> Array:
                    leaving = d_state.astype(dtype)
                    block, place = self._block(chunk)
                    ends_block = (place == self._chunks_per_block - 1) | (chunk.number == last)
                    pl.when(ends_block)(
                        lambda: store(saved, first_item + block, *tile, value=leaving)
                    )
                    d_o = load(d_output, chunk.rows, head, dims).T
                    d_error = chunk.k_last.read(leaving) + self.rule.scale * dot(d_o, chunk.scores)
                    d_v = dot(d_error.astype(dtype), chunk.solve)
                    store(rows, chunk.rows, head, dims, value=d_v.astype(dtype).T)
                    d_state *= chunk.decay
                    d_state += chunk.q.write(self.rule.scale * d_o.astype(jnp.float32))
                    return d_state + chunk.k.write(-d_v)

                scan = Scan(inputs, prepared, batch, self.chunks, request, tile)
                d_state = load_f32(d_final, request, *tile)
                d_state = scan.run(retreat, d_state, (start, end), backwards=True)
                store(d_initial, request, *tile, value=d_state)

            for_each(worker, grid.workers, batch.requests, run)
            fill_rows(
                rows, batch.tokens, rows.shape[0], head, dims, worker=worker, workers=grid.workers
            )

        more_inputs = {"d_output": d_output, "d_final": d_final}
        more_outputs = {"d_initial": jax.ShapeDtypeStruct(d_final.shape, d_final.dtype)}
        out = self._launch(
            kernel, "delta_reverse", grid.programs, tiling, more_inputs, more_outputs
        )
        return out["rows"], out["saved"], out["d_initial"]

    @property
    def _chunks_per_block(self) -> int:
        return self.blocks.size // self.chunks.size

    def _block(self, chunk: PreparedChunk) -> tuple[Array, Array]:
        """Returns which of its request's blocks a chunk is in, and its place there."""
        return divide(chunk.number, self._chunks_per_block)

    def _launch(
        self,
        kernel: Any,
        name: str,
        programs: int,
        tiling: ScanTiling,
        more_inputs: dict[str, Any],
        more_outputs: dict[str, Any],
    ) -> dict[str, Any]:
        """Launches a scan with these further inputs and outputs.

        Either scan writes `rows`, shaped as v, which is E or dV; and `saved`, a state for each
        block, which is S or D.
        """
        v = self.inputs.v
        key_dim = self.inputs.k.shape[-1]
        states = (self.blocks.capacity(self.batch, len(v)), *v.shape[1:], key_dim)
        rows, saved = (jax.ShapeDtypeStruct(shape, v.dtype) for shape in (v.shape, states))
        inputs = {"inputs": self.inputs, "batch": self.batch, "prepared": self.prepared}
        return launch(
            kernel,
            name=name,
            inputs=inputs | more_inputs,
            outputs={"rows": rows, "saved": saved} | more_outputs,
            programs=programs,
            warps=tiling.warps,
            stages=tiling.stages,
        )
