"""The static sizes of a plan."""

import dataclasses

import numpy as np

from recurrent_jax.plans.metadata import MAX_POSITION, IntArray, integer, largest

MAX_TOKENS = 2**24
MAX_REQUESTS = 8192
MAX_SPECULATIVE_TOKENS = 256
_MAX_INDEX = 2**31 - 1
_MAX_TABLE = 2**28

_RANGES = {
    "tokens": (1, MAX_TOKENS),
    "requests": (1, MAX_REQUESTS),
    "tokens_per_request": (1, MAX_TOKENS),
    "key_tokens": (1, MAX_POSITION),
    "slots": (1, _MAX_INDEX),
    "pages": (1, _MAX_INDEX),
    "page_size": (1, MAX_POSITION),
    "pages_per_request": (1, MAX_POSITION),
    "window": (1, MAX_POSITION),
    "conv_pages": (1, _MAX_INDEX),
    "conv_page_size": (1, MAX_POSITION),
    "conv_pages_per_request": (1, MAX_POSITION),
    "conv_width": (1, 4096),
    "block_size": (1, MAX_POSITION),
    "blocks_per_request": (1, MAX_POSITION),
    "speculative_tokens": (1, MAX_SPECULATIVE_TOKENS),
}
_CONV = ("conv_pages", "conv_page_size", "conv_pages_per_request", "conv_width")
_NEEDS = {
    **dict.fromkeys(_CONV, (*_CONV, "pages")),
    "pages": ("page_size", "pages_per_request"),
    "page_size": ("pages", "pages_per_request"),
    "pages_per_request": ("pages", "page_size"),
    "window": ("pages",),
    "block_size": ("blocks_per_request", "slots"),
    "blocks_per_request": ("block_size", "slots"),
    "speculative_tokens": ("slots",),
    "checkpoints": ("slots",),
}
_PRODUCTS = {
    ("pages", "page_size"): _MAX_INDEX,
    ("pages_per_request", "page_size"): MAX_POSITION,
    ("pages_per_request", "requests"): _MAX_TABLE,
    ("conv_pages", "conv_page_size"): _MAX_INDEX,
    ("conv_pages_per_request", "conv_page_size"): MAX_POSITION,
    ("conv_pages_per_request", "requests"): _MAX_TABLE,
    ("blocks_per_request", "requests"): _MAX_TABLE,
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
        window: The widest window of any attention over the pages. With it, a page that lies wholly
            behind the window may be written again, so a page table can be a ring.
        conv_pages, conv_page_size, conv_pages_per_request: The pages, their size and the table's
            width for the conv cache of `qkvr_prep`. Needed, with the next, to plan its table.
        conv_width: The most taps of its convolutions, which says how far back they read.
        block_size: Tokens for each slot of a slot table. Needed, with the next, to plan one.
        blocks_per_request: The slot table's width.
        checkpoints: Whether prefills may save checkpoints.
        speculative_tokens: The window of a speculative request: 1 + the most drafts. Needed to plan
            such requests. At most 256, and at most `block_size`.
    """

    tokens: int
    requests: int
    tokens_per_request: int | None = None
    key_tokens: int | None = None
    slots: int | None = None
    pages: int | None = None
    page_size: int | None = None
    pages_per_request: int | None = None
    window: int | None = None
    conv_pages: int | None = None
    conv_page_size: int | None = None
    conv_pages_per_request: int | None = None
    conv_width: int | None = None
    block_size: int | None = None
    blocks_per_request: int | None = None
    checkpoints: bool = False
    speculative_tokens: int | None = None

    def __post_init__(self) -> None:
        for name, bounds in _RANGES.items():
            value = getattr(self, name)
            if value is not None or name in ("tokens", "requests"):
                object.__setattr__(self, name, integer(f"capacity.{name}", value, *bounds))
        if not isinstance(self.checkpoints, bool):
            raise TypeError(f"capacity.checkpoints must be True or False, got {self.checkpoints!r}")
        for name, needed in _NEEDS.items():
            missing = [other for other in needed if getattr(self, other) is None]
            if getattr(self, name) and missing:
                raise ValueError(f"capacity sets {name}, but lacks {' and '.join(missing)}")
        for (a, b), limit in _PRODUCTS.items():
            integer(
                f"capacity.{a} × {b}", (getattr(self, a) or 1) * (getattr(self, b) or 1), 1, limit
            )
        if self.block_size and self.block_size < (self.speculative_tokens or 0):
            raise ValueError(
                "capacity.block_size must be at least the speculative window, "
                f"speculative_tokens={self.speculative_tokens}; got {self.block_size}"
            )


def check_fits(lengths: IntArray, capacity: Capacity) -> None:
    if not isinstance(capacity, Capacity):
        raise TypeError(f"capacity must be a Capacity, got {type(capacity).__name__}")
    check_bound("len(lengths)", len(lengths), "requests", capacity.requests)
    check_bound("sum(lengths)", lengths.sum(), "tokens", capacity.tokens)
    if (limit := capacity.tokens_per_request) is not None:
        check_bound("max(lengths)", largest(lengths), "tokens_per_request", limit)


def check_bound(what: str, value: int | np.integer, field: str, limit: int) -> None:
    if value > limit:
        raise ValueError(
            f"the batch is over capacity: {what} is {value}, but capacity.{field} is {limit}"
        )
