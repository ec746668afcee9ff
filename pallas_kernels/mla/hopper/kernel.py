"""A tile is one token's heads, 64 at a time, and its output fills an SM's registers at rank 512.

So the latent's columns are split: over two consumers, and at a rank of 1024 over two programs as
well. Each consumer holds its columns of the queries and the output, and the partial scores are
summed through shared memory. A program fetches only its own columns, and fetches them once.
"""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels.attention.call import AttentionCall
from pallas_kernels.attention.hopper.softmax import Softmax
from pallas_kernels.attention.inputs import AttentionInputs, Mask, key_count
from pallas_kernels.batch.schedule import bisect_request
from pallas_kernels.batch.table import Batch, nan_if
from pallas_kernels.common.device import current_device
from pallas_kernels.common.indexing import Index, cdiv, div, divide
from pallas_kernels.common.maths import LOG2_E
from pallas_kernels.common.tracing import Ref
from pallas_kernels.mla.absorbed import PROGRAM_RANK
from pallas_kernels.mla.hopper.exchange import Exchange
from pallas_kernels.mla.hopper.gather import KEYS, Gather
from pallas_kernels.mosaic_lib import mma, warp
from pallas_kernels.mosaic_lib.fragments import (
    ROWS,
    across,
    column_numbers,
    filled,
    optimization_barrier,
    row_numbers,
)
from pallas_kernels.mosaic_lib.gmem import load_global_rows, store_global_rows
from pallas_kernels.mosaic_lib.launch import Role, launch
from pallas_kernels.mosaic_lib.mma import Place
from pallas_kernels.mosaic_lib.operands import STRIP, operand
from pallas_kernels.mosaic_lib.ring import CONSUMERS, Ring
from pallas_kernels.mosaic_lib.sync import await_turn, pass_turn, proxy_fence, sync_warpgroup
from pallas_kernels.mosaic_lib.wgmma import Columns, wgmma, wgmma_wait

_SLOTS = 4
_SPILLED = 32  # Columns of a consumer's queries for which it has no registers.
_SEEN, _ENDING = 0, 1  # A block's notes: a bit for each key, and one of the following.
_MORE, _LAST, _FAILED = range(3)  # The tile goes on; it ends; or it ends and gets NaN.

_Carry = TypeVar("_Carry")


class _Smem(NamedTuple):
    keys: Ring
    queries: Ref  # Each consumer's spilled columns, and then its part of the rotary ones.
    exchange: Exchange
    notes: Ref


class _Sums(NamedTuple):
    output: Array
    softmax: Softmax


def attention(
    inputs: AttentionInputs, batch: Batch, *, mask: Mask, scale: float, with_lse: bool
) -> tuple[Array, None]:
    assert not with_lse, "no latent op returns one"
    call, device = AttentionCall.of(inputs, mask, scale), current_device()
    cluster = 2 if call.v_dim > PROGRAM_RANK and device.is_nvidia else 1
    tiles = call.tokens * pl.cdiv(call.heads, ROWS)
    kernel = _Kernel(call, cluster, tiles, min(tiles, device.sm_count // cluster))
    flat = dataclasses.replace(inputs, q=inputs.q.reshape(-1, call.qk_dim), k=inputs.k[:, 0])
    results = launch(
        [Role(kernel.consume, CONSUMERS, registers=240), Role(kernel.produce, 1, registers=24)],
        name="hopper_latent",
        inputs={"inputs": flat, "batch": batch},
        outputs={"out": call.outputs().out},
        smem=kernel.smem(),
        programs=kernel.teams * cluster,
        cluster=cluster,
    )
    return results["out"].reshape(call.tokens, call.heads, call.v_dim), None


@dataclasses.dataclass(frozen=True)
class _Kernel:
    call: AttentionCall
    cluster: int
    tiles: int
    teams: int  # Clusters. Neighbours take a token's tiles together, and share its keys in L2.

    @property
    def width(self) -> int:
        """A program's columns of the latent."""
        return self.call.v_dim // self.cluster

    def smem(self) -> _Smem:
        keys = operand(_SLOTS, (KEYS,), self.width + STRIP, self.call.dtype)
        return _Smem(
            Ring.of(keys, _SLOTS, 0),
            operand(CONSUMERS, (ROWS,), STRIP, self.call.dtype),
            Exchange.of(self.cluster, KEYS),
            plgpu.SMEM((_SLOTS, 2), jnp.int32),
        )

    def _each_tile(
        self, team: Array, body: Callable[[Array, _Carry], _Carry], carry: _Carry
    ) -> _Carry:
        count = cdiv(self.tiles - team, self.teams)
        result: _Carry = lax.fori_loop(
            jnp.int32(0), count, lambda i, carry: body(team + i * self.teams, carry), carry
        )
        return result

    def _locate(self, tile: Array) -> tuple[Array, Array]:
        """A tile's token, and its first head."""
        token, part = divide(tile, self.tiles // self.call.tokens)
        return token, part * ROWS

    def produce(
        self, program: Array, _: Array, smem: _Smem, inputs: AttentionInputs, batch: Batch, out: Ref
    ) -> None:
        call, ring = self.call, smem.keys
        team, member = divide(program, self.cluster)
        gather = Gather(inputs.k, member * self.width, self.width, call.v_dim)
        smem.exchange.open(True)

        def publish(number: Array) -> None:
            @pl.when(number >= 0)
            def _() -> None:
                gather.finish(ring.buffers.at[ring.slot(number)])
                proxy_fence()
                ring.publish(ring.slot(number))

        def fetch(tile: Array, sent: Array) -> Array:
            token, head = self._locate(tile)
            request, low, high = _visible(call, batch, token)
            count = jnp.maximum(cdiv(high - low, KEYS), 1)
            has_failed = batch.failed(request) & (token < batch.tokens)
            ending = jnp.where(has_failed, jnp.int32(_FAILED), _LAST)

            def look_up(i: Index) -> Array:
                position = low + i * KEYS + warp.numbers()
                row, seen = warp.readable(batch).cache_rows(request, position)
                return jnp.where(seen & (position < high), row, -1)

            def send(i: Array, carry: tuple[Array, Array]) -> tuple[Array, Array]:
                sent, row = carry
                publish(sent - 1)
                slot, following = ring.reserve(sent), look_up(i + 1)
                gather.start(row, ring.buffers.at[slot])
                smem.notes[slot, _SEEN] = warp.ballot(row >= 0)
                smem.notes[slot, _ENDING] = jnp.where(i == count - 1, ending, _MORE)
                return sent + 1, following

            rows = min(ROWS, call.heads)
            first = jnp.minimum(token * call.heads + head, len(inputs.q) - rows)
            pl.when(high > low)(lambda: warp.prefetch(inputs.q.at[pl.ds(first, rows)]))
            return jnp.asarray(lax.fori_loop(jnp.int32(0), count, send, (sent, look_up(0)))[0])

        sent = self._each_tile(team, fetch, jnp.int32(0))
        publish(sent - 1)
        ring.drain(sent)

    def consume(
        self, program: Array, consumer: Array, smem: _Smem, inputs: Ref, batch: Batch, out: Ref
    ) -> None:
        call, ring, width = self.call, smem.keys, self.width // CONSUMERS
        (team, member), rope = divide(program, self.cluster), STRIP // (CONSUMERS * self.cluster)
        share, strips = member * CONSUMERS + consumer, width // STRIP
        key_gain, gain = (
            jnp.float32(1) if x is None else x[0] for x in (inputs.k_scale, inputs.v_scale)
        )
        scale = key_gain * (call.scale * LOG2_E)
        smem.exchange.open(False)
        pl.when(consumer == 1)(lambda: pass_turn(consumer))

        held, queries = width - _SPILLED, smem.queries.at[consumer]

        def rows(tile: Array, tokens: Array | int) -> Array:
            token, head = self._locate(tile)
            heads = head + row_numbers()
            limit = jnp.where(token < tokens, jnp.int32(call.heads), 0)
            return jnp.where(heads < limit, token * call.heads + heads, -1)

        def load_queries(tile: Array) -> Array:
            """The columns that stay in registers. The others go to shared memory."""
            firsts = share * width, share * width + held, call.v_dim + share * rope
            q, spilled, rotary = (
                load_global_rows(inputs.q, rows(tile, batch.tokens), first, size)
                for first, size in zip(firsts, (held, _SPILLED, rope), strict=True)
            )
            mma.store(queries.at[0], Place(), spilled)
            mma.store(queries.at[0], Place(column=_SPILLED), rotary)
            proxy_fence()
            sync_warpgroup()
            return q

        def keys(number: Array, first: Index = consumer * strips, count: int = strips) -> Ref:
            return ring.buffers.at[ring.slot(number), pl.ds(first, count)]

        def score(number: Array, q: Array) -> Array:
            last, rotary = (
                keys(number, i, 1) for i in ((consumer + 1) * strips - 1, CONSUMERS * strips)
            )
            terms: list[tuple[Array | Columns, Columns]] = [
                (q, Columns(keys(number), 0, held)),
                (Columns(queries, 0, _SPILLED), Columns(last, STRIP - _SPILLED, _SPILLED)),
                (Columns(queries, _SPILLED, rope), Columns(rotary, share * rope, rope)),
            ]
            ring.wait(ring.slot(number))
            await_turn(consumer)
            scores = wgmma(None, terms, transposed=True)
            pass_turn(consumer)
            return scores

        def mix(number: Array, part: Array, sums: _Sums) -> _Sums:
            """Starts to add a block's values."""
            seen = smem.notes[ring.slot(number), _SEEN]
            scores = smem.exchange.receive(number, consumer, part)
            scores = lax.cond(seen == -1, lambda x: x, lambda x: _hide(seen, x), scores)

            def rescale(sums: _Sums, scores: Array) -> tuple[_Sums, Array]:
                softmax, scores, shrink = sums.softmax.raised(scores, scale)
                return _Sums(sums.output * across(shrink, width), softmax), scores

            raises = sums.softmax.is_exceeded_by(scores)
            sums, scores = lax.cond(raises, rescale, lambda *same: same, sums, scores)
            softmax, weights = sums.softmax.weigh(scores, scale)
            weights, output = optimization_barrier(weights.astype(call.dtype), sums.output)
            return _Sums(wgmma(output, [(weights, keys(number))]), softmax)

        def attend(tile: Array, number: Array) -> Array:
            q = load_queries(tile)

            def offer(number: Array, part: Array) -> tuple[Array, Array, Array]:
                smem.exchange.send(number, consumer, part)
                return number, smem.notes[ring.slot(number), _ENDING], part

            def fold(carry: Any) -> Any:
                """A block's parts travel while the next one's scores are multiplied."""
                number, _, part, sums = carry
                following = score(number + 1, q)
                sums = mix(number, part, sums)
                offered = offer(number + 1, *wgmma_wait(1, following))
                (output,) = wgmma_wait(0, sums.output)
                ring.release(ring.slot(number))
                return *offered[:2], *optimization_barrier(offered[2]), sums._replace(output=output)

            first = offer(number, *wgmma_wait(0, score(number, q)))
            sums = _Sums(optimization_barrier(filled(0, width))[0], Softmax.empty())
            number, end, part, sums = lax.while_loop(lambda c: c[1] == _MORE, fold, (*first, sums))
            output, softmax = mix(number, part, sums)
            (output,) = wgmma_wait(0, output)
            ring.release(ring.slot(number))
            total = softmax.total + nan_if(end == _FAILED)
            output *= across(gain / jnp.where(total == 0, 1, total), width)
            store_global_rows(
                out, rows(tile, call.tokens), output.astype(call.dtype), share * width
            )
            return number + 1

        self._each_tile(team, attend, jnp.int32(0))


def _visible(call: AttentionCall, batch: Batch, token: Array) -> tuple[Array, Array, Array]:
    """A token's request, and the keys [low, high) that it sees. Padding sees none."""
    guess = jnp.minimum(div(token, batch.longest), batch.requests - 1)
    start, end = batch.rows(guess)
    request = lax.cond(
        (start <= token) & (token < end),
        lambda: guess,
        lambda: bisect_request(batch, lambda _, start: start, token),
    )
    (start, end), keys = batch.rows(request), key_count(batch, request)
    low, high = call.mask.reach(keys - (end - token), keys - (end - token), keys)
    return request, low, jnp.where((start <= token) & (token < end), high, low)


def _hide(seen: Array, scores: Array) -> Array:
    column, offset = column_numbers(KEYS)
    return jnp.where((across(seen >> offset, KEYS) >> column) & 1 == 1, scores, -jnp.inf)
