"""The static sizes of a plan."""

import dataclasses

import numpy as np

from recurrent_jax.plans.metadata import MAX_POSITION, IntArray, integer

MAX_TOKENS = 2**24
MAX_REQUESTS = 8192
_MAX_INDEX = 2**31 - 1

_RANGES = {
    "tokens": (1, MAX_TOKENS),
    "requests": (1, MAX_REQUESTS),
    "tokens_per_request": (1, MAX_TOKENS),
    "key_tokens": (1, MAX_POSITION),
    "slots": (1, _MAX_INDEX),
    "pages": (1, _MAX_INDEX),
    "page_size": (1, MAX_POSITION),
    "pages_per_request": (1, MAX_POSITION),
}


@dataclasses.dataclass(frozen=True, kw_only=True)
class Capacity:
    """The bounds of a batch. Plans of equal capacity share one compilation.

    Attributes:
        tokens: Rows of every packed array, padding included. At most 2²⁴.
        requests: The most requests in a batch. At most 8192.
        tokens_per_request: The most new tokens in one request, if fewer than `tokens`. The decode
            ops need 1, which also spares attention its prefill kernel.
        key_tokens: Rows of `k` and `v` in `packed_attention`, if not `tokens`.
        slots: Slots in each state pool. Needed to plan slots.
        pages: Pages in each cache. Needed, with the next two, to plan a page table.
        page_size: Tokens in a page.
        pages_per_request: The page table's width. It may span at most 2³⁰ tokens.
    """

    tokens: int
    requests: int
    tokens_per_request: int | None = None
    key_tokens: int | None = None
    slots: int | None = None
    pages: int | None = None
    page_size: int | None = None
    pages_per_request: int | None = None

    def __post_init__(self) -> None:
        for name, bounds in _RANGES.items():
            value = getattr(self, name)
            if value is not None or name in ("tokens", "requests"):
                object.__setattr__(self, name, integer(f"capacity.{name}", value, *bounds))
        paging = {name: getattr(self, name) for name in ("pages", "page_size", "pages_per_request")}
        missing = [name for name, value in paging.items() if value is None]
        if 0 < len(missing) < len(paging):
            raise ValueError(
                "capacity needs pages, page_size and pages_per_request together; "
                f"it lacks {' and '.join(missing)}"
            )
        if not missing:
            for name, limit in (("pages", _MAX_INDEX), ("pages_per_request", MAX_POSITION)):
                integer(
                    f"capacity.{name} × page_size", paging[name] * paging["page_size"], 1, limit
                )


def check_fits(lengths: IntArray, capacity: Capacity) -> None:
    if not isinstance(capacity, Capacity):
        raise TypeError(f"capacity must be a Capacity, got {type(capacity).__name__}")
    check_bound("len(lengths)", len(lengths), "requests", capacity.requests)
    check_bound("sum(lengths)", lengths.sum(), "tokens", capacity.tokens)
    if (limit := capacity.tokens_per_request) is not None:
        check_bound("max(lengths)", lengths.max(initial=0), "tokens_per_request", limit)


def check_bound(what: str, value: int | np.integer, field: str, limit: int) -> None:
    if value > limit:
        raise ValueError(
            f"the batch is over capacity: {what} is {value}, but capacity.{field} is {limit}"
        )
