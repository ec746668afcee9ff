"""What the builders share."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import numpy as np

import recurrent_jax as rj


@dataclasses.dataclass(frozen=True)
class Base:
    """`shrink` divides lengths and heads, for devices slower than a GPU; `shards` only heads."""

    shrink: int = 1
    shards: int = 1

    def _heads(self, heads: int) -> int:
        return -(-self._less(heads) // self.shards)

    def _less(self, size: int) -> int:
        return -(-size // self.shrink)

    def _paged_plan(
        self,
        lengths: Sequence[int],
        totals: Sequence[int],
        page_size: int,
        pool: int = 1,
        conv_table: np.ndarray | None = None,
        wider: int = 1,
        **room: Any,
    ) -> rj.Plan:
        """Requests of `totals` tokens, their new ones included.

        `pool` multiplies the pages, and `wider` the page table's width.
        """
        width = -(-max(totals) // page_size)
        pages = len(lengths) * width * pool + 1
        paging = {"pages": pages, "page_size": page_size, "pages_per_request": width * wider}
        return rj.plan_batch(
            lengths,
            computed=np.subtract(totals, lengths),
            page_table=scattered(len(lengths) * width, pages).reshape(-1, width),
            conv_table=conv_table,
            capacity=self._capacity(lengths, **room, **paging),
        )

    @staticmethod
    def _capacity(lengths: Sequence[int], spare: int = 1, **fields: Any) -> rj.Capacity:
        """`spare` multiplies the tokens and requests. Only decode bounds a request's length."""
        fields.setdefault("tokens_per_request", 1 if max(lengths) == 1 else None)
        return rj.Capacity(tokens=sum(lengths) * spare, requests=len(lengths) * spare, **fields)


def scattered(count: int, size: int) -> np.ndarray:
    """`count` distinct indices from 1 up to `size`, in random order."""
    return 1 + np.random.default_rng(0).permutation(size - 1)[:count]
