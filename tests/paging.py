"""A batch on a paged cache, with NaN in all that it should not read."""

import dataclasses

import numpy as np

import recurrent_jax as rj
from tests.support import F32, assert_close, pad_rows, page_table, row_slices


@dataclasses.dataclass(frozen=True)
class Paged:
    lengths: tuple
    computed: tuple
    page_size: int = 16
    holes: tuple = ()  # (request, column)
    seed: int = 0
    longest: int | None = None

    @property
    def totals(self):
        return [a + b for a, b in zip(self.lengths, self.computed, strict=True)]

    @property
    def capacity(self):
        """It has spare rows, requests and pages."""
        width = -(-max(self.totals) // self.page_size)
        return rj.Capacity(
            tokens=sum(self.lengths) + 3,
            requests=len(self.lengths) + 1,
            tokens_per_request=self.longest,
            pages=sum(-(-n // self.page_size) for n in self.totals) + 2,
            page_size=self.page_size,
            pages_per_request=width,
        )

    @property
    def table(self):
        rng = np.random.default_rng(self.seed)
        table = page_table(rng, self.totals, self.page_size, self.capacity.pages)
        for request, column in self.holes:
            table[request][column] = -1
        return table

    def plan(self):
        return rj.plan_batch(
            self.lengths, computed=self.computed, page_table=self.table, capacity=self.capacity
        )

    def chunks(self, **options):
        options = {"computed": self.computed} | options
        return rj.plan_mla_chunks(self.lengths, capacity=self.capacity, **options)

    def slots(self, request):
        """The cache row of each of a request's positions; negative in a hole."""
        position, pages = np.arange(self.totals[request]), np.array(self.table[request], int)
        return pages[position // self.page_size] * self.page_size + position % self.page_size

    def cache(self, rows, window=None, padding=0):
        """Each request's rows in their pages, but for those behind its window."""
        *inner, width = rows[0].shape[1:]
        shape = (self.capacity.pages * self.page_size, *inner, width + padding)
        cache = np.full(shape, np.nan, rows[0].dtype)
        for request, own in enumerate(rows):
            slots = self.slots(request)
            kept = np.arange(len(slots)) > self.computed[request] - (window or np.inf)
            kept &= (slots >= 0) & (self.lengths[request] > 0)
            cache[slots[kept], ..., :width] = own[kept]
        return cache.reshape(-1, self.page_size, *shape[1:])

    def padded(self, x):
        return pad_rows(x, self.capacity.tokens)

    def check(self, out, oracle, dtype):
        """`oracle(request, its packed rows, which of its keys exist)` gives its output."""
        assert out.dtype == dtype
        for request, rows in enumerate(row_slices(self.lengths)):
            if self.lengths[request]:
                assert_close(out[rows], oracle(request, rows, self.slots(request) >= 0), dtype)
        assert not np.asarray(out)[sum(self.lengths) :].astype(F32).any()


# Decodes among prefills, an empty request, a fresh one, and lengths around a tile.
MIXED = Paged((1, 70, 0, 2, 1, 33, 1), (150, 0, 5, 90, 0, 131, 64))
DECODES = Paged((1, 1, 0, 1, 1), (150, 0, 5, 63, 700), longest=1)
DRAFTS = Paged((3, 1, 0, 3, 2), (150, 0, 5, 62, 127), page_size=64, longest=3)
HOLES = dataclasses.replace(MIXED, holes=((0, 8), (3, 4), (5, 7), (5, 9), (4, 0)))
