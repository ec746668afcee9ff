"""The benchmark's workloads. `peers/calls.py` gives the peers the same shapes and distributions."""

import jax
import jax.numpy as jnp

from benchmarks.builders.attention import Attention
from benchmarks.builders.mla import MLA
from benchmarks.builders.recurrent import Mamba, Recurrent
from benchmarks.builders.shaped import Shaped
from benchmarks.builders.training import Training, trained
from benchmarks.calls import Call, retyped
from benchmarks.lengths import LENGTHS
from benchmarks.shapes import SHAPES
from recurrent_jax.layers import GatedDeltaNet, Mamba2

_GDN_LAYER = GatedDeltaNet(hidden=2048, heads=32, key_heads=16, key_dim=128, value_dim=128)
_MAMBA2_LAYER = Mamba2(hidden=2048, heads=64, dim=64, state=128, groups=8)


class Builder(Recurrent, Attention, MLA, Shaped, Training):
    """Makes the calls of every family."""


def shrink() -> int:
    """For a `Builder` whose calls suit this machine."""
    return 1 if jax.default_backend() == "gpu" else 16


def workloads(make: Builder) -> dict[str, Call]:
    even, long, ragged = LENGTHS["8x2k"], LENGTHS["1x16k"], LENGTHS["ragged"]
    return {
        "conv/prefill-8x2k": make.conv(even),
        "conv/decode-b256": make.conv([1] * 256),
        **{f"ssd_prefill/{name}": make.ssd(lengths) for name, lengths in LENGTHS.items()},
        "ssd_prefill/1x16k-h16": make.ssd(long, Mamba(16, 128, 1)),
        "ssd_prefill/8x2k-z": make.ssd(even, z=True),
        "ssd_prefill/8x2k-state256": make.ssd(even, Mamba(128, 256, 8)),
        "ssd_prefill/8x2k-dim128": make.ssd(even, Mamba(24, 256, 1, dim=128)),
        "ssd_state_passing/8x16": make.state_passing(),
        "ssd_decode/b8": make.ssd([1] * 8),
        "ssd_decode/b256": make.ssd([1] * 256),
        **{f"kda_prefill/{name}": make.delta(lengths) for name, lengths in LENGTHS.items()},
        "kda_prefill/8x2k-softplus": make.delta(even, "softplus"),
        "kda_prefill/1x16k-softplus": make.delta(long, "softplus"),
        "kda_prefill/1x32k-h12": make.delta([32768], heads=12),
        "gdn_prefill/8x2k": make.delta(even, "scalar"),
        "gdn_prefill/1x16k": make.delta(long, "scalar"),
        "gdn_prefill/1x32k-h8": make.delta([32768], "scalar", heads=8, key_heads=2),
        "gdn_prefill/16k-among-255": make.delta([1] * 255 + long, "scalar"),
        "kda_decode/b8": make.delta([1] * 8),
        "kda_decode/b256": make.delta([1] * 256),
        "recoverssm/verify-b128x4": make.delta([4] * 128, window=4),
        "recoverssm/verify-b32x16": make.delta([16] * 32, window=16),
        "recoverssm/ssd-verify-b128x4": make.ssd([4] * 128, window=4),
        "recoverssm/conv-verify-b128x4": make.conv([4] * 128, window=4),
        "recoverssm/commit-b128x4": make.commit(128, 4),
        "checkpoint_export/ragged": make.export(ragged),
        "gated_rms_norm/16k": make.norm(16384),
        "flash_attention/swa513-8x2k": make.packed(even, 64, 64, 256, 513),
        "flash_attention/swa513-ragged": make.packed(ragged, 64, 64, 256, 513),
        "flash_attention/swa4096-1x16k": make.packed(long, 32, 8, 128, 4096),
        "flash_attention/causal-8x2k": make.packed(even, 32, 8, 128, None),
        "paged_attention/prefill-4x2k": make.paged([2048] * 4, 2048),
        "paged_attention/decode-b32": make.paged([1] * 32, 8192),
        "paged_attention/decode-b2-128k": make.paged([1] * 2, 131072),
        "write_kv_cache/8x2k": make.cache_write(even, 2048),
        "mla_prefill/8x2k": make.mla_prefill(even),
        "mla_prefill/mixed": make.mla_prefill([1] * 50 + [2048] + [1] * 50, 4096),
        "mla_decode/b8x1": make.mla_decode(8),
        "mla_decode/b128x1": make.mla_decode(128),
        "mla_decode/b128x2": make.mla_decode(128, 2),
        "mla_decode/b128x1-projected": make.mla_absorbed(128),
        "write_latent_cache/8x2k": make.latent_write(even),
        **{name: make.shaped(shape) for name, shape in SHAPES.items()},
        "sparse_mla/b128": make.sparse(128),
        "sparse_mla/b4": make.sparse(4),
        "sparse_mla/prefill-1k": make.sparse(1024, requests=1),
        "sparse_mla_rows/b128": make.sparse_rows(128),
        "sparse_mla_indices/prefill-2k": make.indexer([2048], 8192),
        "sparse_mla_indices/decode-b128": make.indexer([1] * 128, 8192),
        "qkvr_prep/decode-b32": make.qkvr([1] * 32, 101),
        "qkvr_prep/prefill-4x2k": make.qkvr([2048] * 4, 2048),
        "rel_attention/prefill-4x2k": make.relative([2048] * 4, 2048),
        "rel_attention/decode-b32": make.relative([1] * 32, 8192),
        "backward/conv-8x2k": make.backward(make.conv(even, 8192)),
        "backward/conv-ragged": make.packed_conv_backward(ragged, 16896, 8192),
        "backward/norm-16k": trained(make.norm(16384)),
        "backward/ssd-8x2k": make.backward(make.ssd(even)),
        "backward/kda-8x2k": make.backward(make.delta(even)),
        "backward/kda-8x2k-softplus": make.backward(make.delta(even, "softplus")),
        "backward/gdn-8x2k": make.backward(make.delta(even, "scalar")),
        "backward/gdn-1x32k-h8": make.backward(make.delta([32768], "scalar", heads=8, key_heads=2)),
        "backward/causal-8x2k": make.backward(make.packed(even, 32, 8, 128, None)),
        "backward/causal-2x8k": make.backward(make.packed([8192] * 2, 32, 8, 128, None)),
        "backward/d64-8x2k": make.backward(make.packed(even, 32, 8, 64, None, v_dim=64)),
        "backward/d256-2x8k": make.backward(make.packed([8192] * 2, 16, 2, 256, None, v_dim=256)),
        "backward/swa513-8x2k": make.backward(make.packed(even, 64, 64, 256, 513)),
        "backward/gdn-layer": make.layer_backward(_GDN_LAYER, 8, 2048),
        "backward/mamba2-layer": make.layer_backward(_MAMBA2_LAYER, 8, 2048),
        "float32/attention-8x2k": retyped(make.packed(even, 32, 8, 128, None), jnp.float32),
        "float32/ssd-8x2k": retyped(make.ssd(even), jnp.float32),
        "float32/gdn-8x2k": retyped(make.delta(even, "scalar"), jnp.float32),
    }
