"""Every serving op in one step, for tests of properties that they all must have."""

import functools

import jax
import jax.numpy as jnp
import numpy as np

import recurrent_jax as rj
from tests.support import normal, pad_rows, row_slices

SLOTS, PAGE_SIZE, WIDTH = 5, 16, 12
PAGES = SLOTS * WIDTH
_TOKEN_SHAPES = {"x": (2, 16), "dt": (2,), "B": (1, 16), "C": (1, 16), "k": (1, 16), "v": (1, 8)}
_STATE_SHAPES = {
    "conv": (SLOTS, 3, 32),
    "ssd": (SLOTS, 2, 16, 16),
    "k": (PAGES, PAGE_SIZE, 1, 16),
    "v": (PAGES, PAGE_SIZE, 1, 8),
}


def capacity(tokens, requests, tokens_per_request=None):
    paging = {"pages": PAGES, "page_size": PAGE_SIZE, "pages_per_request": WIDTH}
    return rj.Capacity(
        tokens=tokens,
        requests=requests,
        tokens_per_request=tokens_per_request,
        slots=SLOTS,
        **paging,
    )


def plan(slots, lengths, computed, capacity):
    """The request in slot s owns pages s, s + SLOTS, and so on."""
    table = np.array(slots)[:, None] + SLOTS * np.arange(WIDTH)
    return rj.plan_batch(
        lengths, computed=computed, slots=slots, page_table=table, capacity=capacity
    )


def tokens(rng, *rows):
    return {name: normal(rng, *rows, *shape) for name, shape in _TOKEN_SHAPES.items()}


def blank_state(*layers):
    return {
        name: jnp.full((*layers, *shape), jnp.nan, jnp.float32)
        for name, shape in _STATE_SHAPES.items()
    }


@functools.partial(jax.jit, static_argnames="backend", donate_argnames="state")
def step(tokens, state, plan, layer=None, *, backend):
    """Each op's output, side by side in one array, and the new state."""
    decode = plan.capacity.tokens_per_request == 1
    conv, ssd = (rj.conv_decode, rj.ssd_decode) if decode else (rj.conv_prefill, rj.ssd_prefill)
    x, dt, B, C, k, v = (tokens[name] for name in _TOKEN_SHAPES)
    weight, A = normal(np.random.default_rng(0), 32, 4), np.array([-0.01, -1], np.float32)
    common, new = {"layer": layer, "backend": backend}, {}
    a, new["conv"] = conv(x.reshape(-1, 32), weight, state["conv"], plan, **common)
    b, new["ssd"] = ssd(x, dt, A, B, C, state["ssd"], plan, dt_softplus=True, **common)
    new["k"], new["v"] = rj.write_kv_cache(k, v, state["k"], state["v"], plan, **common)
    c = rj.paged_attention(x, new["k"], new["v"], plan, window=40, **common)
    return jnp.concatenate(
        [y.reshape(len(x), -1) / scale for y, scale in ((a, 1), (b, 16), (c, 1))], 1
    ), new


def serve(requests, schedule, capacity, backend):
    """Feeds requests in steps of `{slot: tokens}`. Gives each slot's outputs, and the state."""
    state, outputs = blank_state(), {slot: [] for slot in requests}
    done = dict.fromkeys(requests, 0)
    for counts in schedule:
        pieces = [
            jax.tree.map(lambda x, s=s, n=n: x[done[s] :][:n], requests[s])
            for s, n in counts.items()
        ]
        packed = jax.tree.map(lambda *x: pad_rows(np.concatenate(x), capacity.tokens), *pieces)
        lengths = list(counts.values())
        batch = plan(list(counts), lengths, [done[slot] for slot in counts], capacity)
        y, state = step(packed, state, batch, backend=backend)
        for slot, rows in zip(counts, row_slices(lengths), strict=True):
            outputs[slot].append(np.asarray(y)[rows])
            done[slot] += counts[slot]
    return {slot: np.concatenate(parts) for slot, parts in outputs.items()}, state
