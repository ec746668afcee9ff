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
    """The static sizes of a batch. Plans of equal capacity share one compilation.

    A pool holds a recurrent state in each of its slots, and a cache holds the keys of `page_size`
    tokens in each of its pages. Set the sizes of those that the model has.

    Attributes:
        tokens: The rows of every packed array, padding included. At most 2²⁴.
        requests: The most requests in a batch. At most 8192.
        tokens_per_request: The most new tokens in one request; `tokens` by default. The decode ops
            need 1, which also spares attention its prefill kernel.
        key_tokens: The rows of `k` and `v` in `packed_attention`; `tokens` by default.
        slots: The slots in each state pool. None by default, for plans without slots.
        pages, page_size, pages_per_request: The pages in each cache, the tokens in a page, and the
            page table's width, which may span at most 2³⁰ tokens. None by default, for plans
            without a page table.
        window: The widest window of any attention over the pages. With it, a page that lies wholly
            behind the window may be written again, so a page table can be a ring. No bound by
            default.
        conv_pages, conv_page_size, conv_pages_per_request, conv_width: The pages, their size and
            the table's width for the conv cache of `qkvr_prep`, and the most taps of its filters.
            None by default, for plans without a conv table.
        block_size, blocks_per_request: The tokens that each entry of a slot table stands for, and
            the table's width. None by default, for plans without a slot table.
        checkpoints: Whether prefills may save an extra state for a prefix cache. False by default.
        speculative_tokens: The most new tokens of a speculative request: 1 + its drafts. At most
            256, and at most `block_size`. None by default, for plans without such requests.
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
