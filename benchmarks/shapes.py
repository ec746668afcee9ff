"""Batches of causal attention over a paged cache, which our calls and the peers' both read.

This module imports neither JAX nor torch.
"""

from collections.abc import Sequence
from typing import NamedTuple

K = 1024
RANK, ROPE_DIM, LATENT_SCALE = 512, 64, 192**-0.5  # DeepSeek-V3's.


class Heads(NamedTuple):
    heads: int
    kv_heads: int
    dim: int


class Shape(NamedTuple):
    """One call. `lengths` are each request's new tokens, and `keys` include them."""

    lengths: Sequence[int]
    keys: Sequence[int]
    model: Heads
    page_size: int = 16
    window: int | None = None
    fp8: bool = False
    bounded: bool = True  # Whether the capacity has `tokens_per_request`.
    table_keys: int = 0  # What the page table spans, if that is more than the longest request.

    @property
    def is_latent(self) -> bool:
        return self.model.dim == RANK + ROPE_DIM

    @property
    def pages(self) -> list[int]:
        """How many each request fills."""
        return [-(-keys // self.page_size) for keys in self.keys]

    @property
    def table_width(self) -> int:
        return max(*self.pages, self.table_keys // self.page_size)


def equal(requests: int, tokens: int, keys: int, model: Heads, page_size: int = 16) -> Shape:
    return Shape([tokens] * requests, [keys] * requests, model, page_size)


def latent(requests: int, tokens: int, keys: int, heads: int) -> Shape:
    """Each request is 7 keys shorter than the last."""
    model = Heads(heads, 1, RANK + ROPE_DIM)
    return Shape([tokens] * requests, [keys - 7 * i for i in range(requests)], model, 64)


def _prefill(requests: int, tokens: int, keys: int, model: Heads, page_size: int = 16) -> Shape:
    return equal(requests, tokens, keys, model, page_size)._replace(bounded=False)


_LLAMA, _QWEN = Heads(32, 8, 128), Heads(16, 2, 256)
_PAGED = {
    "verify-b1x4-32k": equal(1, 4, 32 * K, _LLAMA),
    "verify-b8x4-32k": equal(8, 4, 32 * K, _LLAMA),
    "verify-b64x4-4k": equal(64, 4, 4 * K, _LLAMA),
    "verify-d256-b4x4-32k": equal(4, 4, 32 * K, _QWEN, 64),
    "chunk-b1x64-64k": _prefill(1, 64, 64 * K, _LLAMA),
    "chunk-b1x512-64k": _prefill(1, 512, 64 * K, Heads(8, 1, 128)),
    "decode-skewed": Shape([1] * 64, [32 * K] + [512] * 63, _LLAMA),
    "d256-8x2k": _prefill(8, 2 * K, 2 * K, _QWEN, 64),
    "d256-1x16k": _prefill(1, 16 * K, 16 * K, _QWEN, 64),
    "d96-8x2k": _prefill(8, 2 * K, 2 * K, Heads(32, 32, 96)),
    "d64-8x2k": _prefill(8, 2 * K, 2 * K, Heads(32, 8, 64)),
    "decode-b32-fp8": equal(32, 1, 8 * K, Heads(64, 8, 128), 128)._replace(fp8=True),
    "fp8-b4x2048-8k": _prefill(4, 2 * K, 8 * K, _LLAMA)._replace(fp8=True),
}
_LATENT = {
    "b128x1-4k-h128": latent(128, 1, 4 * K, 128),
    "b128x2-4k-h128": latent(128, 2, 4 * K, 128),
    "b32x1-32k-h128": latent(32, 1, 32 * K, 128),
    "b32x1-32k-h32": latent(32, 1, 32 * K, 32),
    "b4x1-64k-h16": latent(4, 1, 64 * K, 16),
    "b4x2-64k-h16": latent(4, 2, 64 * K, 16),
}
# The benchmark's workloads of this kind, by name.
SHAPES = {f"paged_attention/{name}": shape for name, shape in _PAGED.items()} | {
    f"latent_attention/{name}": shape for name, shape in _LATENT.items()
}
