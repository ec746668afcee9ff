"""Recurrent and attention kernels for NVIDIA GPUs, as functional JAX.

The names exported here are the whole public interface.
"""

from pallas_kernels.batch.table import CHECKPOINT_ALIGNMENT
from recurrent_jax import layers
from recurrent_jax.ops.attention.api import (
    RelativeFeatures,
    attention,
    packed_attention,
    paged_attention,
    relative_attention,
)
from recurrent_jax.ops.attention.cache import write_kv_cache
from recurrent_jax.ops.attention.drop_in import dot_product_attention, flax_attention
from recurrent_jax.ops.conv.api import (
    causal_conv,
    conv_decode,
    conv_prefill,
    conv_verify,
    packed_conv,
)
from recurrent_jax.ops.delta.api import (
    delta_rule,
    delta_rule_decode,
    delta_rule_prefill,
    delta_rule_verify,
    packed_delta_rule,
)
from recurrent_jax.ops.dispatch import Backend, backends_of
from recurrent_jax.ops.fallback import FallbackWarning
from recurrent_jax.ops.mla.api import latent_attention, mla_decode, mla_prefill, write_latent_cache
from recurrent_jax.ops.mla.indexer import sparse_mla_indices
from recurrent_jax.ops.mla.sparse import sparse_latent_attention, sparse_mla, sparse_mla_rows
from recurrent_jax.ops.norm import gated_rms_norm
from recurrent_jax.ops.qkvr.api import log_scaling_factors, qkvr_prep
from recurrent_jax.ops.recurrence.commit import Records, recoverssm_commit
from recurrent_jax.ops.recurrence.export import export_checkpoints
from recurrent_jax.ops.ssd.api import packed_ssd, ssd, ssd_decode, ssd_prefill, ssd_verify
from recurrent_jax.ops.ssd.state_passing import ssd_state_passing
from recurrent_jax.plans.capacity import Capacity
from recurrent_jax.plans.checkpoints import CheckpointPolicy
from recurrent_jax.plans.chunks import ChunkPlan, plan_chunks
from recurrent_jax.plans.commit import (
    CommitPlan,
    PostprocessMetadata,
    plan_commit,
    recoverssm_metadata,
    recoverssm_postprocess,
)
from recurrent_jax.plans.mla_chunks import MLAChunk, MLAChunkPlan, plan_mla_chunks
from recurrent_jax.plans.plan import Plan
from recurrent_jax.plans.planner import plan_batch
from recurrent_jax.plans.shards import join_plans
from recurrent_jax.plans.speculation import recoverssm_request_indices, recoverssm_spec_rows
from recurrent_jax.plans.tokens import TokenMetadata
from recurrent_jax.plans.vllm import plan_from_vllm

__version__ = "0.1.0"

__all__ = [
    "CHECKPOINT_ALIGNMENT",
    "Backend",
    "Capacity",
    "CheckpointPolicy",
    "ChunkPlan",
    "CommitPlan",
    "FallbackWarning",
    "MLAChunk",
    "MLAChunkPlan",
    "Plan",
    "PostprocessMetadata",
    "Records",
    "RelativeFeatures",
    "TokenMetadata",
    "attention",
    "backends_of",
    "causal_conv",
    "conv_decode",
    "conv_prefill",
    "conv_verify",
    "delta_rule",
    "delta_rule_decode",
    "delta_rule_prefill",
    "delta_rule_verify",
    "dot_product_attention",
    "export_checkpoints",
    "flax_attention",
    "gated_rms_norm",
    "join_plans",
    "latent_attention",
    "layers",
    "log_scaling_factors",
    "mla_decode",
    "mla_prefill",
    "packed_attention",
    "packed_conv",
    "packed_delta_rule",
    "packed_ssd",
    "paged_attention",
    "plan_batch",
    "plan_chunks",
    "plan_commit",
    "plan_from_vllm",
    "plan_mla_chunks",
    "qkvr_prep",
    "recoverssm_commit",
    "recoverssm_metadata",
    "recoverssm_postprocess",
    "recoverssm_request_indices",
    "recoverssm_spec_rows",
    "relative_attention",
    "sparse_latent_attention",
    "sparse_mla",
    "sparse_mla_indices",
    "sparse_mla_rows",
    "ssd",
    "ssd_decode",
    "ssd_prefill",
    "ssd_state_passing",
    "ssd_verify",
    "write_kv_cache",
    "write_latent_cache",
]
