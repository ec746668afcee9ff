"""Recurrent and attention kernels for NVIDIA GPUs, as functional JAX.

The names exported here are the whole public interface.
"""

from recurrent_jax.ops.attention.api import attention, packed_attention, paged_attention
from recurrent_jax.ops.attention.cache import write_kv_cache
from recurrent_jax.ops.conv.api import causal_conv, conv_decode, conv_prefill
from recurrent_jax.ops.dispatch import Backend, FallbackWarning, backends_of
from recurrent_jax.ops.norm import gated_rms_norm
from recurrent_jax.ops.ssd.api import ssd, ssd_decode, ssd_prefill
from recurrent_jax.ops.ssd.state_passing import ssd_state_passing
from recurrent_jax.plans.capacity import Capacity
from recurrent_jax.plans.chunks import ChunkPlan, plan_chunks
from recurrent_jax.plans.plan import Plan
from recurrent_jax.plans.planner import plan_batch, plan_from_vllm

__version__ = "0.1.0"

__all__ = [
    "Backend",
    "Capacity",
    "ChunkPlan",
    "FallbackWarning",
    "Plan",
    "attention",
    "backends_of",
    "causal_conv",
    "conv_decode",
    "conv_prefill",
    "gated_rms_norm",
    "packed_attention",
    "paged_attention",
    "plan_batch",
    "plan_chunks",
    "plan_from_vllm",
    "ssd",
    "ssd_decode",
    "ssd_prefill",
    "ssd_state_passing",
    "write_kv_cache",
]
