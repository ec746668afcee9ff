"""The delta rule's prefill: chunks are prepared side by side, then scanned from slot to slot.

With S₀ the state that enters a chunk, and the pieces of `Prepared`:

    U = (I + M)⁻¹·diag(β)·(V − (k̂·exp Γ) S₀ᵀ)
    O = scale·((q̂·exp Γ) S₀ᵀ + scores·U)
    S = S₀·diag(exp Γ_last) + Uᵀ (k̂·exp(Γ_last − Γ))

Rows of the state are independent, so a program takes one slice of them.
"""

import dataclasses
import functools

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jaxtyping import Float

from pallas_kernels.batch import Batch
from pallas_kernels.checkpoint import scan_and_store
from pallas_kernels.delta.chunks import Chunking, Prepared
from pallas_kernels.delta.inputs import Inputs, Rule
from pallas_kernels.delta.prepare import prepare
from pallas_kernels.device import current_device
from pallas_kernels.launch import Ref, launch
from pallas_kernels.maths import dot
from pallas_kernels.schedule import count_lanes, fill_rows, for_each
from pallas_kernels.state_grid import Tile
from pallas_kernels.tiles import block, cdiv, div, divide, load, load_f32, store, tile_size

_PROGRAMS_PER_CORE = 32


@dataclasses.dataclass(frozen=True)
class Config:
    chunk: int
    rows: int  # Of the state, in one program.
    warps: int
    stages: int


def choose_config(inputs: Inputs, batch: Batch, rule: Rule) -> Config:
    (_, heads, value_dim), device = inputs.v.shape, current_device()
    width = tile_size(inputs.k.shape[-1], 16)
    if inputs.v.dtype == jnp.float32:  # No tensor cores: every product is unrolled.
        return Config(chunk=16, rows=16, warps=4, stages=1)
    # With few requests, time goes by the number of steps, so chunks are long and slices thin.
    rows_per_core = batch.requests * heads * value_dim / device.cores
    if inputs.per_channel and not rule.bounds_decay(
        inputs
    ):  # Its preparation is too slow on longer chunks.
        best = Config(chunk=16, rows=128, warps=4, stages=3)
        if rows_per_core < 160 or width > 128:
            best = Config(chunk=16, rows=32, warps=2, stages=4)
    elif rows_per_core < 48:
        best = Config(chunk=32, rows=32, warps=4, stages=5 if inputs.per_channel else 4)
    elif rows_per_core < 160 or not inputs.per_channel or width > 128:
        best = Config(chunk=32, rows=64, warps=4, stages=3)
    else:
        best = Config(chunk=16, rows=128, warps=4, stages=3)
    stage_bytes = 2 * best.chunk * (3 * width + best.rows + 2 * best.chunk)
    room = (device.shared_bytes - 2 * best.rows * (width + best.chunk)) // stage_bytes
    return dataclasses.replace(best, stages=max(1, min(best.stages, room)))


def prefill(
    inputs: Inputs,
    pool: Float[Array, "slots heads value_dim key_dim"],
    batch: Batch,
    *,
    rule: Rule,
) -> tuple[Float[Array, "tokens heads value_dim"], Float[Array, "slots heads value_dim key_dim"]]:
    config = choose_config(inputs, batch, rule)
    tokens = len(inputs.v)
    _, heads, value_dim, key_dim = pool.shape
    chunking = Chunking.of(batch, config.chunk)
    height = tile_size(value_dim, 16, config.rows)
    blocks = pl.cdiv(value_dim, height)
    lanes = count_lanes(batch.requests, heads * blocks, _PROGRAMS_PER_CORE)

    def kernel(
        program: Array, inputs: Inputs, batch: Batch, prepared: Prepared, o: Ref, pool: Ref
    ) -> None:
        lane, rest = divide(program, heads * blocks)
        head, number = divide(rest, blocks)
        dims = block(number, height, value_dim)
        tile = (head, dims, block(0, tile_size(key_dim, 16), key_dim))

        def run(item: Array) -> None:
            request = batch.count - 1 - item  # Schedulers put the long requests last.
            (start, end), slots = batch.rows(request), batch.slots(request)

            @pl.when(slots.live)
            def _() -> None:
                state = load_f32(pool, slots.source, *tile, where=slots.resumes)
                scan = functools.partial(
                    _scan, inputs, prepared, o, batch, request, tile, chunking, rule
                )
                scan_and_store(scan, state, (start, end), batch, request, pool, tile)

            fill_rows(o, start, jnp.where(slots.live, start, end), head, dims)

        for_each(lane, lanes, batch.count, run)
        fill_rows(o, batch.tokens, tokens, head, dims, lane=lane, lanes=lanes)

    prepared = prepare(inputs, batch, chunking, rule)
    results = launch(
        kernel,
        name="delta_scan",
        inputs={"inputs": inputs, "batch": batch, "prepared": prepared},
        outputs={"o": jax.ShapeDtypeStruct(inputs.v.shape, inputs.v.dtype), "pool": pool},
        programs=lanes * heads * blocks,
        warps=config.warps,
        stages=config.stages,
    )
    return results["o"], results["pool"]


def _scan(
    inputs: Inputs,
    prepared: Prepared,
    o: Ref,
    batch: Batch,
    request: Array,
    tile: Tile,
    chunking: Chunking,
    rule: Rule,
    state: Array,
    span: tuple[Array, Array],
) -> Array:
    """Everything is transposed, so that the state is a left operand and stays in registers."""
    head, dims, columns = tile
    size, dtype = chunking.size, inputs.v.dtype
    origin, first_item = chunking.origin(batch, request), chunking.first_item(batch, request)
    first, stop = div(span[0] - origin, size), cdiv(span[1] - origin, size)
    square = block(0, size, size)

    def fetch(i: Array) -> list[Array]:
        """The loads that Triton would not pipeline: the chunk's decay, and any scalar factors."""
        if inputs.per_channel:
            return [load(prepared.decay, head, first_item + i, columns, where=i < stop)]
        rows = chunking.rows(origin + i * size, *span)
        decay = load(prepared.decay, head, first_item + i, 0, where=i < stop)
        return [decay, *(load(ref, head, rows) for ref in prepared.decayed)]

    def advance(i: Array, carry: tuple[Array, list[Array]]) -> tuple[Array, list[Array]]:
        state, (decay, *factors) = carry
        rows = chunking.rows(origin + i * size, *span)
        following = fetch(i + 1)
        if inputs.per_channel:
            q, k, k_last = (load(ref, head, rows, columns) for ref in prepared.decayed)
        else:
            q, k = (load(ref, rows, inputs.key_head(head), columns) for ref in (inputs.q, inputs.k))
            k_last = k
        v = load(inputs.v, rows, head, dims)
        solve, scores = (load(ref, head, rows, square) for ref in (prepared.solve, prepared.scores))

        entering = state.astype(dtype)
        recalled, output = dot(entering, k.T), dot(entering, q.T)
        if factors:
            output, recalled = output * factors[0][None, :], recalled * factors[1][None, :]
        update = dot((v.T.astype(jnp.float32) - recalled).astype(dtype), solve.T)
        output += dot(update.astype(dtype), scores.T)
        store(o, rows, head, dims, value=(rule.scale * output).astype(dtype).T)
        if factors and dtype == jnp.float16:  # A small key's factor would overflow the update.
            k_last = (k * factors[2][:, None]).astype(dtype)
        elif factors:
            update *= factors[2][None, :]
        return state * decay + dot(update.astype(dtype), k_last), following

    state, _ = lax.fori_loop(first, stop, advance, (state, fetch(first)))
    return state
