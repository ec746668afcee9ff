"""An Inkling attention layer of any size, and its caches, for the QKVR suites."""

import dataclasses
import functools

import numpy as np
import pytest

import recurrent_jax as rj
from tests import oracles
from tests.support import BF16, jitted, normal, pad_rows, page_table

BACKENDS = pytest.mark.parametrize(
    "backend", ["xla", "pallas", pytest.param("triton", marks=pytest.mark.gpu)]
)


@dataclasses.dataclass(frozen=True)
class Layer:
    """It serves three requests of up to 160 tokens."""

    heads: int = 4
    kv_heads: int = 2
    dim: int = 24
    features: int = 5
    extent: int = 19
    taps: int = 4
    conv_page_size: int = 4
    page_size: int = 16
    offsets: tuple = (26, 1)
    dtype: np.dtype = BF16

    @functools.cached_property
    def weights(self):
        rng, taps = np.random.default_rng(0), (self.kv_heads * self.dim, self.taps)
        shapes = (taps, taps, (self.dim,), (self.dim,), (self.features, self.extent))
        return [(normal(rng, *shape) / 2).astype(self.dtype) for shape in shapes]

    def capacity(self, tokens):
        width, conv_width = (-(-160 // size) for size in (self.page_size, self.conv_page_size))
        return rj.Capacity(
            tokens=tokens,
            requests=4,
            pages=3 * width + 1,
            page_size=self.page_size,
            pages_per_request=width,
            conv_pages=3 * conv_width + 1,
            conv_page_size=self.conv_page_size,
            conv_pages_per_request=conv_width,
            conv_width=self.taps,
        )

    @functools.cached_property
    def tables(self):
        rng, capacity = np.random.default_rng(1), self.capacity(1)
        return {
            "page_table": page_table(rng, [160] * 3, self.page_size, capacity.pages),
            "conv_table": page_table(rng, [160] * 3, self.conv_page_size, capacity.conv_pages),
        }

    def plan(self, lengths, computed, tokens):
        return rj.plan_batch(
            lengths, computed=computed, capacity=self.capacity(tokens), **self.tables
        )

    def inputs(self, seed=2):
        """`[request, position, width]`."""
        width = (self.heads + 2 * self.kv_heads) * self.dim + self.heads * self.features
        return normal(np.random.default_rng(seed), 3, 160, width, dtype=self.dtype)

    def caches(self):
        """Full of NaN."""
        capacity, row = self.capacity(1), max(self.offsets) + self.dim + 3
        conv = (capacity.conv_pages, self.kv_heads, self.conv_page_size, row)
        paged = (capacity.pages, self.page_size, self.kv_heads, self.dim)
        return [np.full(shape, np.nan, self.dtype) for shape in (conv, paged, paged)]

    def op(self, backend, **options):
        k_offset, v_offset = self.offsets
        options |= {"heads": self.heads, "k_offset": k_offset, "v_offset": v_offset}
        return jitted(rj.qkvr_prep, backend=backend, **options)

    def step(self, backend, x, caches, computed, lengths, tokens, **options):
        """Runs each request's next tokens of `x`, followed by NaN up to `tokens` rows."""
        rows = pad_rows(packed(x, computed, lengths), tokens)
        plan = self.plan(lengths, computed, tokens)
        q, rel, *caches = self.op(backend, **options)(rows, *self.weights, *caches, plan)
        return q, rel, caches

    def expected(self, x, totals, tau=None):
        """q and rel, `[request, position, ...]`, and the caches after each request's `totals`."""
        results, caches = [], self.caches()
        for request, total in enumerate(totals):
            own = None if tau is None else tau[request]
            q, rel, raw, *kv = oracles.qkvr(x[request], *self.weights, heads=self.heads, tau=own)
            results.append((q, rel))
            column, offset = np.divmod(np.arange(total), self.conv_page_size)
            page = np.array(self.tables["conv_table"][request])[column]
            for first, values in zip(self.offsets, raw, strict=True):
                caches[0][page, :, offset, first : first + self.dim] = values[:total]
            column, offset = np.divmod(np.arange(total), self.page_size)
            page = np.array(self.tables["page_table"][request])[column]
            for cache, values in zip(caches[1:], kv, strict=True):
                cache[page, offset] = values[:total]
        return *map(np.stack, zip(*results, strict=True)), caches


def packed(x, computed, lengths):
    return np.concatenate([own[a : a + n] for own, a, n in zip(x, computed, lengths, strict=True)])
