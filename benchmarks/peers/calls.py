"""Each peer's call for a workload, on inputs like those in `benchmarks/workloads.py`."""

import itertools
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from importlib import import_module
from types import SimpleNamespace
from typing import Any, TypeAlias

import torch

from benchmarks.lengths import LENGTHS

Run: TypeAlias = Callable[[], Any]

F32 = torch.float32
_KIMI = "vllm.models.kimi_k3.nvidia.ops."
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


def kda_prefill(lengths: Sequence[int]) -> Run:
    import_module("vllm._flashkda_C")
    flash, tokens, size = torch.ops._flashkda_C, sum(lengths), len(lengths)
    q, k, v, gate, out = (normal(1, tokens, 32, 128) for _ in range(5))
    initial, final = (normal(size, 32, 128, 128, dtype=F32) for _ in range(2))
    space = torch.empty(
        flash.get_workspace_size(tokens, 32, size), dtype=torch.uint8, device="cuda"
    )
    beta, a_log, bias = normal(1, tokens, 32), normal(32, dtype=F32), normal(32, 128, dtype=F32)
    operands = (q, k, v, gate, beta, 128**-0.5, out, space, a_log, bias, -5.0)
    return partial(
        flash.fwd, *operands, cu_seqlens=offsets(lengths), initial_state=initial, final_state=final
    )


def gdn_prefill(lengths: Sequence[int]) -> Run:
    """It takes g and β already activated, which is not timed."""
    tokens = sum(lengths)
    return partial(
        import_module("fla.ops.gated_delta_rule").chunk_gated_delta_rule,
        *(normal(1, tokens, heads, 128) for heads in (16, 16, 32)),
        negative(1, tokens, 32),
        normal(1, tokens, 32).sigmoid(),
        initial_state=normal(len(lengths), 32, 128, 128, dtype=F32),
        output_final_state=True,
        use_qk_l2norm_in_kernel=True,
        cu_seqlens=offsets(lengths).long(),
    )


def kda_decode(size: int) -> Run:
    return partial(
        import_module(_KIMI + "third_party.kda.fused_recurrent").fused_recurrent_kda_packed_decode,
        normal(size, 3 * 4096),
        normal(1, size, 32, 128),
        normal(1, size, 32),
        normal(32, dtype=F32),
        normal(4096, dtype=F32),
        -5.0,
        normal(size + 1, 32, 128, 128, dtype=F32),
        scattered(size),
    )


def recoverssm(size: int, window: int, *, commit: bool) -> Run:
    module, tokens = import_module(_KIMI + "recoverssm"), size * window
    pool = normal(size + 1, 32, 128, 128, dtype=F32)
    records = module.KDARecoverSSMRecords.allocate(size, 32, window, 128, torch.bfloat16, "cuda")
    a_log, bias = normal(32, dtype=F32), normal(4096, dtype=F32)
    starts, slots = offsets([window] * size), scattered(size)
    operands = (*(normal(1, tokens, 32, 128) for _ in range(4)), normal(1, tokens, 32))
    verify = partial(
        module.kda_recoverssm_verify,
        *operands,
        a_log,
        bias,
        -5.0,
        pool,
        records,
        starts,
        slots,
        window,
    )
    if not commit:
        return verify
    verify()
    layer = SimpleNamespace(
        kv_cache=(normal(size + 1, 2 + window, 3 * 4096), pool),
        recoverssm_records=records,
        A_log=a_log,
        dt_bias=bias,
        local_num_heads=32,
        head_dim=128,
        gate_lower_bound=-5.0,
    )
    context = module.KDARecoverSSMCommitContext.create(
        [layer], spec_query_len=window, max_num_reqs=size
    )
    accepted = ints(1 + i % window for i in range(size))
    # The context holds only pointers, so the closure keeps the layer alive.
    return lambda: (layer, context.commit(accepted, slots, starts))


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
    **{f"kda_prefill/{name}": ("flashkda", partial(kda_prefill, n)) for name, n in LENGTHS.items()},
    "gdn_prefill/8x2k": ("fla", partial(gdn_prefill, _EVEN)),
    "kda_decode/b8": ("vllm", partial(kda_decode, 8)),
    "kda_decode/b256": ("vllm", partial(kda_decode, 256)),
    "recoverssm/verify-b128x4": ("vllm", partial(recoverssm, 128, 4, commit=False)),
    "recoverssm/commit-b128x4": ("vllm", partial(recoverssm, 128, 4, commit=True)),
    "flash_attention/swa513-8x2k": ("fa3", partial(packed, _EVEN, 64, 64, 256, 513)),
    "flash_attention/swa513-ragged": ("fa3", partial(packed, _RAGGED, 64, 64, 256, 513)),
    "flash_attention/swa4096-1x16k": ("fa3", partial(packed, _LONG, 32, 8, 128, 4096)),
    "flash_attention/causal-8x2k": ("fa3", partial(packed, _EVEN, 32, 8, 128, None)),
    "paged_attention/prefill-4x2k": ("fa3", partial(paged, [2048] * 4, 2048)),
    "paged_attention/decode-b32": ("fa3", partial(paged, [1] * 32, 8192)),
    "paged_attention/decode-b2-128k": ("fa3", partial(paged, [1] * 2, 131072)),
}
