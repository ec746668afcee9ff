"""Each peer's call for a workload, on inputs like those in `benchmarks/workloads.py`."""

import itertools
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from importlib import import_module
from typing import Any, TypeAlias

import torch

from benchmarks.lengths import LENGTHS

Run: TypeAlias = Callable[[], Any]

F32 = torch.float32
_MAMBA = "vllm.model_executor.layers.mamba.ops."


def normal(*shape: int, dtype: Any = torch.bfloat16) -> Any:
    return torch.randn(shape, device="cuda").to(dtype)


def negative(*shape: int) -> Any:
    return -torch.rand(shape, device="cuda")


def ints(values: Iterable[int]) -> Any:
    return torch.tensor(list(values), device="cuda", dtype=torch.int32)


def offsets(lengths: Iterable[int]) -> Any:
    return ints(itertools.accumulate(lengths, initial=0))


def scattered(count: int) -> Any:
    """Slots or pages from 1 to `count`, in random order. vLLM reserves 0."""
    return (torch.randperm(count, device="cuda") + 1).int()


def conv(lengths: Sequence[int]) -> Run:
    module, size = import_module(_MAMBA + "causal_conv1d"), len(lengths)
    x, weight, bias = normal(sum(lengths), 10240), normal(10240, 4), normal(10240)
    pool, slots = normal(size + 1, 3, 10240).transpose(1, 2), scattered(size)
    if max(lengths) == 1:
        return partial(module.causal_conv1d_update, x, pool, weight, bias, "silu", slots)
    resumes = torch.ones(size, dtype=torch.bool, device="cuda")
    return partial(
        module.causal_conv1d_fn, x.t(), weight, bias, pool, offsets(lengths), slots, resumes
    )


def ssd_prefill(lengths: Sequence[int]) -> Run:
    tokens = sum(lengths)
    chunks = [[min(128, n - start) for start in range(0, n, 128)] for n in lengths]
    return partial(
        import_module(_MAMBA + "ssd_combined").mamba_chunk_scan_combined_varlen,
        normal(tokens, 128, 64),
        normal(tokens, 128) - 3,
        A=8 * negative(128),
        B=normal(tokens, 8, 128),
        C=normal(tokens, 8, 128),
        D=normal(128, dtype=F32),
        dt_bias=normal(128, dtype=F32),
        dt_softplus=True,
        initial_states=normal(len(lengths), 128, 64, 128, dtype=F32),
        state_dtype=F32,
        chunk_size=128,
        cu_seqlens=offsets(lengths),
        cu_chunk_seqlens=offsets(itertools.chain(*chunks)),
        last_chunk_indices=offsets(map(len, chunks))[1:] - 1,
        seq_idx=ints(i for i, own in enumerate(chunks) for _ in own),
        out=normal(tokens, 128, 64),
    )


def ssd_decode(size: int) -> Run:
    return partial(
        import_module(_MAMBA + "mamba_ssm").selective_state_update,
        normal(size + 1, 128, 64, 128, dtype=F32),
        normal(size, 128, 64),
        dt=normal(size, 128, 1).expand(-1, -1, 64),
        A=negative(128, 1, 1).expand(-1, 64, 128),
        B=normal(size, 8, 128),
        C=normal(size, 8, 128),
        D=normal(128, 1).expand(-1, 64),
        dt_bias=normal(128, 1).expand(-1, 64),
        dt_softplus=True,
        state_batch_indices=scattered(size),
        out=normal(size, 128, 64),
    )


def state_passing() -> Run:
    return partial(
        import_module(_MAMBA + "ssd_state_passing")._state_passing_fwd,
        normal(128, 128, 8192, dtype=F32),
        negative(128, 128, 128),
        ints(range(15, 128, 16)),
        normal(8, 128, 8192, dtype=F32),
    )


def flash_attention_3(lengths: Sequence[int], **arguments: Any) -> Run:
    import_module("vllm.vllm_flash_attn._vllm_fa3_C")
    attend = import_module("vllm.vllm_flash_attn.flash_attn_interface").flash_attn_varlen_func
    queries = {"cu_seqlens_q": offsets(lengths), "max_seqlen_q": max(lengths)}
    return partial(attend, causal=True, fa_version=3, **queries, **arguments)


def packed(lengths: Sequence[int], heads: int, kv_heads: int, dim: int, window: int | None) -> Run:
    tokens = sum(lengths)
    return flash_attention_3(
        lengths,
        q=normal(tokens, heads, dim),
        k=normal(tokens, kv_heads, dim),
        # It has no kernel for 256 and 128, so vLLM pads V. The padding itself is not timed.
        v=torch.nn.functional.pad(normal(tokens, kv_heads, 128), (0, dim - 128)),
        cu_seqlens_k=offsets(lengths),
        max_seqlen_k=max(lengths),
        window_size=window and (window - 1, 0),
    )


def paged(lengths: Sequence[int], context: int) -> Run:
    pages = len(lengths) * context // 128
    return flash_attention_3(
        lengths,
        q=normal(sum(lengths), 64, 128),
        k=normal(pages + 1, 128, 8, 128),
        v=normal(pages + 1, 128, 8, 128),
        block_table=scattered(pages).view(len(lengths), -1),
        seqused_k=ints([context] * len(lengths)),
        max_seqlen_k=context,
    )


_EVEN, _LONG, _RAGGED = LENGTHS["8x2k"], LENGTHS["1x16k"], LENGTHS["ragged"]

PEERS: dict[str, tuple[str, Callable[[], Run]]] = {
    "conv/prefill-8x2k": ("vllm", partial(conv, _EVEN)),
    "conv/decode-b256": ("vllm", partial(conv, [1] * 256)),
    **{f"ssd_prefill/{name}": ("vllm", partial(ssd_prefill, n)) for name, n in LENGTHS.items()},
    "ssd_state_passing/8x16": ("vllm", state_passing),
    "ssd_decode/b8": ("vllm", partial(ssd_decode, 8)),
    "ssd_decode/b256": ("vllm", partial(ssd_decode, 256)),
    "flash_attention/swa513-8x2k": ("fa3", partial(packed, _EVEN, 64, 64, 256, 513)),
    "flash_attention/swa513-ragged": ("fa3", partial(packed, _RAGGED, 64, 64, 256, 513)),
    "flash_attention/swa4096-1x16k": ("fa3", partial(packed, _LONG, 32, 8, 128, 4096)),
    "flash_attention/causal-8x2k": ("fa3", partial(packed, _EVEN, 32, 8, 128, None)),
    "paged_attention/prefill-4x2k": ("fa3", partial(paged, [2048] * 4, 2048)),
    "paged_attention/decode-b32": ("fa3", partial(paged, [1] * 32, 8192)),
    "paged_attention/decode-b2-128k": ("fa3", partial(paged, [1] * 2, 131072)),
}
