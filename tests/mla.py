"""An MLA model of any size, and the checks of its ops on a paged batch."""

import dataclasses

import numpy as np

import recurrent_jax as rj
from tests import oracles
from tests.support import BF16, F32, FP8, assert_close, jitted, normal


@dataclasses.dataclass(frozen=True)
class Model:
    heads: int = 3
    nope: int = 24
    rope: int = 8
    value: int = 20
    rank: int = 48
    dtype: np.dtype = BF16
    cache_scale: float | None = None
    padding: int = 0

    def arrays(self, batch, window=None):
        """q, the up-projection, the cache, and each request's rows as the cache means them."""
        rng = np.random.default_rng(0)
        q = normal(rng, sum(batch.lengths), self.heads, self.nope + self.rope, dtype=self.dtype)
        up = normal(rng, self.rank, self.heads, self.nope + self.value) / self.rank**0.5
        stored = FP8 if self.cache_scale else self.dtype
        rows = [normal(rng, n, self.rank + self.rope, dtype=stored) for n in batch.totals]
        meant = [x.astype(F32) * (self.cache_scale or 1) for x in rows]
        return q, up.astype(self.dtype), batch.cache(rows, window, self.padding), meant


def check(backend, batch, model, window, chunks=None):
    """`mla_prefill` with `chunks` as the planner's options, if any; `mla_decode` with None."""
    q, up, cache, rows = model.arrays(batch, window)
    options = {"rope_dim": model.rope, "window": window, "cache_scale": model.cache_scale}
    op, plans = rj.mla_decode, [batch.plan()]
    if chunks is not None:
        op, plans = (
            rj.mla_prefill,
            [*plans, batch.chunks(window=window, **chunks) if chunks else None],
        )
    out = jitted(op, backend=backend, **options)(batch.padded(q), up, cache, *plans)

    def oracle(request, own, present):
        return oracles.mla(q[own], up, rows[request], model.rope, window=window, present=present)

    batch.check(out, oracle, model.dtype)
    return np.asarray(out)


def check_latent_attention(backend, batch, model, window):
    _, _, cache, rows = model.arrays(batch, window)
    shape = (sum(batch.lengths), model.heads, model.rank + model.rope)
    q, options = normal(np.random.default_rng(1), *shape, dtype=model.dtype), {"window": window}
    options |= {"rank": model.rank, "scale": 0.15}
    op = jitted(rj.latent_attention, cache_scale=model.cache_scale, backend=backend, **options)

    def oracle(request, own, present):
        return oracles.latent_attention(q[own], rows[request], present=present, **options)

    batch.check(op(batch.padded(q), cache, batch.plan()), oracle, model.dtype)


def check_sparse(backend, tokens, heads, k, dtype, stored, widths):
    """Rows repeat, and some are −1 or past the cache. Those after the count hold NaN."""
    rng, (rank, used, row) = np.random.default_rng(0), widths
    q, cache = normal(rng, tokens, heads, used, dtype=dtype), normal(rng, 300, row, dtype=stored)
    cache[:, used:] = cache[0] = np.nan
    rows, counts = rng.integers(1, 310, (tokens, k)), rng.integers(k // 2, k + 1, tokens)
    rows[rng.random(rows.shape) < 0.1], counts[:2] = -1, (0, k)
    rows[np.arange(k) >= counts[:, None]] = 0
    options = {"rank": rank, "scale": 0.2, "cache_scale": 1.0 if stored == FP8 else None}

    out = jitted(rj.sparse_latent_attention, backend=backend, **options)(q, cache, rows, counts)

    expected = [
        oracles.latent_attention(
            x[None], cache[own[(own > 0) & (own < 300)], :used], rank, scale=0.2
        )
        for x, own in zip(q, rows, strict=True)
    ]
    assert out.dtype == dtype
    assert_close(out, np.concatenate(expected), dtype)
    assert not out[0].any()
