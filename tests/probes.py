"""Inputs whose outputs show what a kernel read, and how often.

- Counter: SSD with x = 1, B = C = 1, Δ = 1 and A = 0. After n tokens the state is initial + n.
- Digits: a convolution with weights 1, 10, 100, 1000. The digits are the inputs, newest first.
- Mean: attention with q = 0 and value row j filled with j. It gives the mean visible position.
"""

import functools

import jax
import jax.numpy as jnp
import numpy as np

import recurrent_jax as rj
from tests.support import F16, F32, jitted


def pool_plan(lengths, pool, tokens=None, **metadata):
    """By default request i resumes in slot i. A speculative window is 4 tokens."""
    capacity = rj.Capacity(
        tokens=tokens or sum(lengths),
        checkpoints="checkpoint_slots" in metadata,
        speculative_tokens=4 if "speculative" in metadata else None,
        requests=len(lengths),
        slots=len(pool),
        tokens_per_request=max(lengths),
    )
    metadata = {"slots": range(len(lengths)), "computed": [1] * len(lengths)} | metadata
    return rj.plan_batch(lengths, capacity=capacity, **metadata)


def counter_inputs(*rows, x=1, dt=1, A=0, dtype=F32):
    ones = np.ones((*rows, 1, 1), dtype)
    x, dt = (np.broadcast_to(v, rows).astype(dtype)[..., None] for v in (x, dt))
    return x[..., None], dt, np.array([A], F32), ones, ones


def counter_pool(values):
    return np.array(values, F32).reshape(-1, 1, 1, 1)


def counter(backend, lengths, initial, *, slots=None, dt_softplus=False, **values):
    """The outputs and the pool, flattened."""
    pool = counter_pool(initial)
    plan = pool_plan(lengths, pool, **({} if slots is None else {"slots": slots}))
    op = rj.ssd_decode if max(lengths) == 1 else rj.ssd_prefill
    call = jitted(op, dt_softplus=dt_softplus, backend=backend)
    return flat(call(*counter_inputs(sum(lengths), **values), pool, plan))


def digits(backend, op, requests, pool, **metadata):
    """The outputs, and each slot's history."""
    pool = np.array(pool, F32)[..., None]
    plan = pool_plan([len(request) for request in requests], pool, **metadata)
    x, weight = np.concatenate(requests).astype(F32)[:, None], np.array([[1, 10, 100, 1000]], F32)
    y, pool = jitted(op, backend=backend)(x, weight, pool, plan)
    return y.ravel().tolist(), pool[..., 0].tolist()


def mean(backend, form, queries, keys, *, window=None, nan_before=0, heads=(1, 1), dim=16):
    """Each query's output, `[queries, heads · dim]`. Memory past the keys is NaN."""
    rows, dtype = -(-keys // 16) * 16, F32
    if backend == "mosaic":  # It takes neither float32 nor narrow heads.
        dim, dtype = 192 if form in ("latent", "sparse") else -(-dim // 64) * 64, F16
    v = np.broadcast_to(np.arange(rows, dtype=dtype)[:, None, None], (rows, heads[1], dim)).copy()
    v[:nan_before] = v[keys:] = np.nan
    q, options = np.zeros((queries, heads[0], dim), dtype), {"window": window, "backend": backend}
    if form == "dense":
        out = rj.attention(q[None], v[None, :keys], v[None, :keys], **options)
    elif form == "packed":
        capacity = rj.Capacity(tokens=queries, key_tokens=rows, requests=1)
        plan = rj.plan_batch([queries], key_lengths=[keys], capacity=capacity)
        out = rj.packed_attention(q, v, v, plan, **options)
    else:
        cache = v.reshape(-1, 16, *v.shape[1:])
        out = _PAGED[form](q, cache, paged_plan(queries, keys, cache), **options)
    return np.asarray(out, F32).reshape(queries, -1)


@functools.partial(jax.jit, static_argnames=("window", "backend"))
def mean_step(cache, plan, *, window=None, backend):
    """Writes each new token's position to the cache, and attends. Gives a number for each row."""
    v = jnp.broadcast_to(plan.positions[:, None, None], (len(plan.positions), *cache.shape[2:]))
    v = v.astype(cache.dtype)
    _, cache = rj.write_kv_cache(v, v, cache, cache, plan, backend=backend)
    out = rj.paged_attention(0 * v, cache, cache, plan, window=window, backend=backend)
    return out[:, 0, 0], cache


def _relative(q, cache, plan, **options):
    return rj.relative_attention(q, q[..., :8], cache, cache, plan, **options)


def _latent(q, cache, plan, **options):
    """In float16, which holds the positions exactly, and takes the two-pass kernels."""
    q, cache = q.astype(F16), cache[:, :, 0].astype(F16)
    return rj.latent_attention(q, cache, plan, rank=min(q.shape[-1], 128), scale=1, **options)


def _expanded(q, cache, plan, **options):
    """Each head's value is the latent's first column."""
    up = np.zeros((q.shape[-1] - 2, q.shape[1], q.shape[-1] + 1), F32)
    up[0] = 1
    batch = {"computed": plan.computed, "capacity": plan.capacity, "window": options["window"]}
    chunks = rj.plan_mla_chunks(plan.lengths, decode_tokens=0, **batch)
    return rj.mla_prefill(q, up, cache[:, :, 0], plan, chunks, rope_dim=2, **options)


def _sparse(q, cache, plan, *, window, backend):
    indices = np.asarray(plan.positions)[:, None] - np.arange(window or 200)
    rows = rj.sparse_mla_rows(
        indices, plan, cache[:, :, 0], backend=backend.replace("mosaic", "auto")
    )
    options = {"rank": min(q.shape[-1] - 2, 128), "scale": 1, "backend": backend}
    return rj.sparse_latent_attention(q, cache[:, :, 0], *rows, **options)


_PAGED = {
    "paged": lambda q, cache, plan, **options: rj.paged_attention(q, cache, cache, plan, **options),
    "relative": _relative,
    "latent": _latent,
    "expanded": _expanded,
    "sparse": _sparse,
}


def paged_plan(queries, keys, cache, pages=None):
    """One request on the given pages, or on all of them in order."""
    pages = range(len(cache)) if pages is None else pages
    capacity = rj.Capacity(
        tokens=queries,
        requests=1,
        pages=len(cache),
        page_size=cache.shape[1],
        pages_per_request=len(pages),
    )
    return rj.plan_batch(
        [queries], computed=[keys - queries], page_table=[pages], capacity=capacity
    )


def flat(tree):
    return jax.tree.map(lambda x: np.asarray(x).astype(F32).ravel().tolist(), tree)
