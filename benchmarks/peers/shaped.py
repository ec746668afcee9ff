"""The peers of the paged or latent attention that a `Shape` describes."""

from functools import partial
from importlib import import_module
from typing import Any

import torch

from benchmarks.peers.attention import flash_attention_3
from benchmarks.peers.tensors import Run, ints, normal, scattered
from benchmarks.shapes import LATENT_SCALE, RANK, Shape


def on_flash_attention_3(shape: Shape) -> Run:
    """An fp8 cache takes fp8 queries too. Its latent kernel has no fp8, and reads bfloat16."""
    attend = partial(
        flash_attention_3,
        shape.lengths,
        block_table=_page_table(shape),
        seqused_k=ints(shape.keys),
        max_seqlen_k=max(shape.keys),
        window_size=shape.window and (shape.window - 1, 0),
    )
    if shape.is_latent:
        q, rows = _queries(shape) / 2, _cache(shape)
        keys = {"k": rows[..., RANK:], "v": rows[..., :RANK]}
        return attend(q=q[..., RANK:], q_v=q[..., :RANK], softmax_scale=LATENT_SCALE, **keys)
    dtype = torch.float8_e4m3fn if shape.fp8 else torch.bfloat16
    ones = torch.ones(len(shape.keys), shape.model.kv_heads, device="cuda")
    scales = {f"{name}_descale": ones for name in "qkv" if shape.fp8}
    return attend(
        q=_queries(shape, dtype), k=_cache(shape, dtype), v=_cache(shape, dtype), **scales
    )


def on_flash_mla(shape: Shape) -> Run:
    """Its first call makes the schedule, so that is not timed."""
    module, q = import_module("vllm.third_party.flashmla.flash_mla_interface"), _queries(shape) / 2
    return partial(
        module.flash_mla_with_kvcache,
        q.view(len(shape.keys), -1, *q.shape[1:]),
        _cache(shape),
        _page_table(shape),
        ints(shape.keys),
        RANK,
        module.get_mla_metadata()[0],
        softmax_scale=LATENT_SCALE,
        causal=True,
    )


def _queries(shape: Shape, dtype: Any = torch.bfloat16) -> Any:
    return normal(sum(shape.lengths), shape.model.heads, shape.model.dim, dtype=dtype)


def _cache(shape: Shape, dtype: Any = torch.bfloat16) -> Any:
    return normal(sum(shape.pages) + 1, shape.page_size, *shape.model[1:], dtype=dtype)


def _page_table(shape: Shape) -> Any:
    used = torch.arange(shape.table_width, device="cuda") < ints(shape.pages)[:, None]
    return used.int().masked_scatter(used, scattered(sum(shape.pages)))
