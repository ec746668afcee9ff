"""The peers of the recurrences and their companions."""

import itertools
from collections.abc import Sequence
from functools import partial
from importlib import import_module
from types import SimpleNamespace

import torch

from benchmarks.peers.tensors import Run, ints, negative, normal, offsets, scattered

F32 = torch.float32
_KIMI = "vllm.models.kimi_k3.nvidia.ops."
_MAMBA = "vllm.model_executor.layers.mamba.ops."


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
