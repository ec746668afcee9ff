"""The sweep's cases: a covering cross of batches, models, pages and options.

No case's caches pass 2.2 GB. This module imports neither JAX nor torch.
"""

from collections.abc import Iterator, Sequence
from typing import Any

from benchmarks.shapes import RANK, ROPE_DIM, Heads, K, Shape

_LLAMA, _LLAMA_70B, _EIGHTH = Heads(32, 8, 128), Heads(64, 8, 128), Heads(8, 1, 128)
_QWEN2, _QWEN3, _QWEN3_5 = Heads(28, 4, 128), Heads(40, 8, 128), Heads(16, 2, 256)
_SMALL, _GPT_OSS = Heads(32, 8, 64), Heads(64, 8, 64)
_PHI2, _PHI3, _DANUBE = Heads(32, 32, 80), Heads(32, 32, 96), Heads(32, 8, 80)
_VERIFY_TOKENS = 16

_Case = tuple[str, Shape]


def _mla(heads: int) -> Heads:
    return Heads(heads, 1, RANK + ROPE_DIM)


def _keys(requests: int, longest: int, ragged: bool) -> list[int]:
    """Ragged requests are spread evenly from an eighth of the longest up, in no order."""
    return [round(longest * (1 - ragged * 7 / 8 * (i * 0.618 % 1))) for i in range(requests)]


def _named(kind: str, batch: str, shape: Shape, ragged: bool) -> _Case:
    heads, kv_heads, dim = shape.model
    marks = {
        f"h{heads}" if shape.is_latent else f"h{heads}:{kv_heads}x{dim}": True,
        f"p{shape.page_size}": True,
        "ragged": ragged,
        f"w{shape.window}": shape.window,
        "fp8": shape.fp8,
        "open": not shape.bounded,
        f"table{shape.table_keys // K}k": shape.table_keys,
    }
    described = "-".join([batch, *(mark for mark, applies in marks.items() if applies)])
    return f"{'latent' if shape.is_latent else kind}/{described}", shape


def _case(
    requests: int, tokens: int, k: int, model: Heads, page: int, ragged: bool = False, **more: Any
) -> _Case:
    """The longest request has k · 1024 keys."""
    keys = [max(n, tokens) for n in _keys(requests, k * K, ragged)]
    kind = "decode" if tokens == 1 else "verify" if tokens <= _VERIFY_TOKENS else "chunk"
    shape = Shape([tokens] * requests, keys, model, page, **more)
    return _named(kind, f"b{requests}x{tokens}-{k}k", shape, ragged)


def _mixed(
    short: Sequence[int], chunk: Sequence[int], model: Heads, page: int, **more: Any
) -> _Case:
    """Ragged (requests, tokens, k) around one chunk of (tokens, k)."""
    (requests, tokens, k), (chunk_tokens, chunk_k) = short, chunk
    lengths, keys = [tokens] * requests, _keys(requests, k * K, ragged=True)
    lengths.insert(requests // 2, chunk_tokens)
    keys.insert(requests // 2, chunk_k * K)
    shape = Shape(lengths, keys, model, page, bounded=False, **more)
    return _named("mixed", f"b{requests}x{tokens}-{k}k+{chunk_tokens}-{chunk_k}k", shape, True)


def _decodes() -> Iterator[_Case]:
    yield _case(1, 1, 128, _LLAMA, 16)
    yield _case(1, 1, 32, _QWEN3_5, 64)
    yield _case(3, 1, 128, _EIGHTH, 64, ragged=True)
    yield _case(3, 1, 16, _PHI3, 16, bounded=False)
    yield _case(8, 1, 8, _QWEN2, 16, table_keys=128 * K)
    yield _case(17, 1, 32, _QWEN3, 16, ragged=True)
    yield _case(17, 1, 4, _PHI2, 64)
    yield _case(32, 1, 16, _LLAMA, 16, window=4096)
    yield _case(70, 1, 8, _GPT_OSS, 16, ragged=True, bounded=False)
    yield _case(70, 1, 4, _QWEN3_5, 16, fp8=True)
    yield _case(128, 1, 4, _LLAMA_70B, 64, ragged=True, window=1024)
    yield _case(256, 1, 1, _LLAMA, 16, table_keys=128 * K)
    yield _case(256, 1, 2, _GPT_OSS, 16, window=128)
    yield _case(256, 1, 4, _EIGHTH, 16, ragged=True)
    yield _case(4, 1, 64, _LLAMA, 64, fp8=True)


def _verifies() -> Iterator[_Case]:
    yield _case(1, 2, 128, _QWEN3_5, 64)
    yield _case(3, 2, 64, _QWEN2, 16, ragged=True)
    yield _case(70, 2, 2, _PHI3, 16, ragged=True)
    yield _case(256, 2, 1, _SMALL, 64)
    yield _case(17, 2, 16, _LLAMA_70B, 16, fp8=True, bounded=False)
    yield _case(1, 4, 8, _LLAMA, 16, table_keys=128 * K)
    yield _case(3, 4, 128, _GPT_OSS, 16, ragged=True)
    yield _case(17, 4, 8, _QWEN3, 64, bounded=False)
    yield _case(70, 4, 8, _QWEN3_5, 16, ragged=True, window=1024)
    yield _case(256, 4, 2, _LLAMA, 16, ragged=True, bounded=False, table_keys=32 * K)
    yield _case(8, 4, 32, _LLAMA, 16, fp8=True)
    yield _case(128, 4, 2, _GPT_OSS, 64, window=128)
    yield _case(1, 8, 64, _DANUBE, 16)
    yield _case(3, 8, 32, _PHI3, 64, ragged=True)
    yield _case(17, 8, 32, _EIGHTH, 16, ragged=True)
    yield _case(32, 8, 16, _QWEN2, 64, window=4096)
    yield _case(70, 8, 4, _SMALL, 16, ragged=True, fp8=True)
    yield _case(1, 16, 128, _QWEN3, 16)
    yield _case(8, 16, 16, _QWEN3_5, 64, ragged=True, fp8=True)
    yield _case(17, 16, 4, _PHI2, 16, ragged=True, bounded=False)
    yield _case(70, 16, 2, _LLAMA_70B, 16)
    yield _case(256, 16, 1, _QWEN2, 64, ragged=True)


def _chunks() -> Iterator[_Case]:
    yield _case(1, 32, 32, _QWEN2, 16)
    yield _case(3, 32, 64, _QWEN3_5, 16, ragged=True, bounded=False)
    yield _case(17, 32, 8, _LLAMA, 64, ragged=True, fp8=True)
    yield _case(70, 32, 1, _PHI3, 16)
    yield _case(256, 32, 1, _GPT_OSS, 16, window=128)
    yield _case(1, 64, 128, _EIGHTH, 64)
    yield _case(3, 64, 16, _QWEN3, 16, bounded=False, table_keys=128 * K)
    yield _case(17, 64, 16, _SMALL, 16, ragged=True, window=4096)
    yield _case(70, 64, 2, _QWEN3_5, 64, ragged=True)
    yield _case(1, 128, 32, _PHI3, 16)
    yield _case(1, 128, 128, _LLAMA, 16, fp8=True)
    yield _case(3, 128, 32, _GPT_OSS, 64, ragged=True, bounded=False)
    yield _case(17, 128, 4, _QWEN2, 16, ragged=True, window=1024)
    yield _case(8, 128, 8, _PHI2, 64)
    yield _case(1, 512, 1, _LLAMA, 16, bounded=False, table_keys=128 * K)
    yield _case(1, 512, 32, _QWEN3_5, 64)
    yield _case(1, 512, 128, _SMALL, 16)
    yield _case(3, 512, 8, _QWEN3, 16, ragged=True, bounded=False)
    yield _case(3, 512, 16, _QWEN3_5, 16, fp8=True, bounded=False)
    yield _case(8, 512, 16, _DANUBE, 16, window=4096, bounded=False)
    yield _case(17, 512, 2, _GPT_OSS, 16, ragged=True, window=128, bounded=False)
    yield _case(17, 512, 4, _PHI3, 64, ragged=True, bounded=False)


def _mixtures() -> Iterator[_Case]:
    yield _mixed((70, 1, 4), (512, 8), _LLAMA, 16)
    yield _mixed((3, 1, 128), (512, 1), _QWEN2, 16)
    yield _mixed((255, 1, 2), (128, 64), _QWEN3_5, 64)
    yield _mixed((17, 4, 32), (512, 4), _LLAMA, 16, table_keys=128 * K)
    yield _mixed((32, 2, 4), (64, 32), _PHI3, 16)
    yield _mixed((70, 4, 8), (512, 16), _GPT_OSS, 16, window=1024)
    yield _mixed((32, 8, 16), (128, 32), _LLAMA_70B, 64, fp8=True)


def _latents() -> Iterator[_Case]:
    yield _case(1, 1, 128, _mla(16), 64)
    yield _case(1, 1, 128, _mla(128), 64)
    yield _case(3, 4, 64, _mla(32), 64, ragged=True)
    yield _case(3, 16, 16, _mla(128), 64)
    yield _case(8, 2, 32, _mla(128), 16, ragged=True)
    yield _case(17, 1, 16, _mla(64), 64, ragged=True, bounded=False)
    yield _case(17, 8, 8, _mla(16), 16)
    yield _case(70, 1, 8, _mla(16), 64, ragged=True, table_keys=128 * K)
    yield _case(70, 2, 4, _mla(64), 64)
    yield _case(256, 1, 1, _mla(128), 64)
    yield _case(256, 4, 2, _mla(32), 64, ragged=True)
    yield _case(8, 1, 32, _mla(16), 64, fp8=True)
    yield _case(70, 1, 8, _mla(128), 64, ragged=True, fp8=True)
    yield _mixed((32, 1, 16), (32, 8), _mla(16), 64)


CASES = dict([*_decodes(), *_verifies(), *_chunks(), *_mixtures(), *_latents()])
