"""The peers of attention, MLA and Inkling's layer."""

from collections.abc import Callable, Sequence
from functools import partial
from importlib import import_module
from types import SimpleNamespace
from typing import Any

import torch

from benchmarks.peers.tensors import Run, ints, normal, offsets, scattered

_INKLING = "vllm.models.inkling."


def flash_attention_3(lengths: Sequence[int], **arguments: Any) -> Callable[..., Any]:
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


def mla_prefill(lengths: Sequence[int]) -> Run:
    """vLLM's steps in torch: gather, project up, repeat the rotary key, pad V, attend, unpad."""
    tokens = sum(lengths)
    cache, pages = normal(tokens // 64 + 1, 64, 1088), scattered(tokens // 64)
    q, weight = normal(tokens, 64, 256), normal(64 * 320, 1024) / 32
    attend = flash_attention_3(
        lengths, q=q, cu_seqlens_k=offsets(lengths), max_seqlen_k=max(lengths), window_size=(512, 0)
    )

    def run() -> Any:
        rows = cache.index_select(0, pages).view(tokens, -1)
        up = torch.nn.functional.linear(rows[:, :1024].contiguous(), weight).view(tokens, 64, -1)
        k = torch.empty_like(q)
        k[..., :192] = up[..., :192]
        k[..., 192:] = rows[:, None, 1024:]
        out = attend(k=k, v=torch.nn.functional.pad(up[..., 192:], (0, 128)))
        return out[..., :128].contiguous()

    return run


def mla_decode(size: int, queries: int) -> Run:
    backend = import_module("vllm.models.dots3_note.nvidia.attention").Dots3NoteTritonMLAImpl
    return partial(
        backend._forward_swa_mqa,
        SimpleNamespace(head_size=1088, kv_lora_rank=1024, sliding_window=513, scale=1 / 16),
        normal(size * queries, 64, 1088) / 2,
        normal(size * 32 + 1, 64, 1088),
        SimpleNamespace(
            query_len=queries,
            block_table=scattered(size * 32).view(size, -1),
            seq_lens=ints(range(2048, 2048 - 7 * size, -7)),
        ),
        torch.ones(1, device="cuda"),
    )


def sparse_mla(tokens: int) -> Run:
    attend = import_module("vllm.third_party.flashmla.flash_mla_interface").flash_mla_sparse_fwd
    picks = [torch.randperm(8192, device="cuda")[:2048] + 8192 * i for i in range(tokens)]
    keys = normal(tokens * 8192, 1, 1088)[..., :576]
    return partial(
        attend, normal(tokens, 128, 576), keys, torch.stack(picks).int()[:, None], 192**-0.5
    )


def qkvr_prep(size: int, length: int, context: int) -> Run:
    tokens, width, conv_width = size * length, -(-context // 128), -(-context // 4)
    request, step = (
        f(torch.arange(tokens, device="cuda"), length)
        for f in (torch.floor_divide, torch.remainder)
    )
    position = step + context - length
    pages, conv_pages = (scattered(size * n).view(size, n) for n in (width, conv_width))
    return partial(
        import_module(_INKLING + "nvidia.ops.qkvr_prep").fused_qkvr_prep,
        qkvr=normal(tokens, 80 * 128 + 64 * 16),
        k_weight=normal(1024, 4),
        v_weight=normal(1024, 4),
        q_norm_weight=normal(128),
        k_norm_weight=normal(128),
        rel_proj=normal(16, 1024) / 4,
        log_scaling=1.1 + normal(tokens, dtype=torch.float32) / 50,
        conv_cache=normal(size * conv_width + 1, 8, 4, 256),
        key_cache=normal(size * width + 1, 128, 8, 128),
        value_cache=normal(size * width + 1, 128, 8, 128),
        positions=position,
        seq_idx=request.int(),
        query_start=(request * length).int(),
        conv_block_table=conv_pages,
        conv_slot_mapping=conv_pages[request, position // 4] * 4 + position % 4,
        attention_slot_mapping=pages[request, position // 128] * 128 + position % 128,
        eps=1e-6,
        num_q_heads=64,
        num_kv_heads=8,
        head_dim=128,
        d_rel=16,
        off_k=0,
        off_v=128,
        conv_block_size=4,
    )


def rel_attention(lengths: Sequence[int], context: int) -> Run:
    pages = len(lengths) * context // 128
    return partial(
        import_module(_INKLING + "amd.ops.fa4_rel_attention").inkling_fa4_rel_attention,
        normal(sum(lengths), 64, 128),
        normal(pages + 1, 128, 8, 128),
        normal(pages + 1, 128, 8, 128),
        rel_logits=normal(sum(lengths), 64, 1024),
        rel_extent=1024,
        block_table=scattered(pages).view(len(lengths), -1),
        cache_seqlens=ints([context] * len(lengths)),
        cu_seqlens_q=offsets(lengths),
        max_seqlen_q=max(lengths),
        max_kv_len=context,
        softmax_scale=1 / 128,
        causal=True,
        window_size=(-1, -1),
    )
