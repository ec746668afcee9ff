"""Calls of the recurrences and their companions."""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

import recurrent_jax as rj
from benchmarks.builders.base import Base, scattered
from benchmarks.calls import Call, Random

F32 = jnp.float32


class Mamba(NamedTuple):
    heads: int
    state: int
    groups: int
    pool_dtype: Any = F32
    dim: int = 64


MAMBA_MODELS = {
    "mamba2-2.7b": Mamba(80, 128, 1, jnp.bfloat16),
    "Granite-4.0-H-Small": Mamba(128, 128, 1, jnp.bfloat16),
    "Nemotron-H-56B": Mamba(256, 256, 8),
    "Nemotron-3-Nano": Mamba(64, 128, 8),
    "Nemotron-3-Super": Mamba(128, 128, 8),
}
# The gate, and the value heads. Qwen3-Next has the sizes of Qwen3.5-35B.
DELTA_MODELS = {
    "Kimi-Linear": ("softplus", 32),
    "Kimi-K3": ("bounded", 96),
    "Qwen3.5-35B": ("scalar", 32),
    "Qwen3.5-27B": ("scalar", 48),
    "Qwen3.5-397B": ("scalar", 64),
}


class Recurrent(Base):
    def conv(self, lengths: Sequence[int], channels: int = 10240, **room: Any) -> Call:
        plan, channels = self._pool_plan(lengths, **room), self._less(channels)
        arrays = {
            "x": Random((plan.capacity.tokens, channels)),
            "weight": Random((channels, 4)),
            "bias": Random((channels,)),
            "plan": plan,
        }
        pool = Random((plan.capacity.slots or 0, 3, channels))
        if plan.capacity.speculative_tokens:
            return Call(rj.conv_verify, arrays | {"pool": pool}, options={"activation": "silu"})
        op = rj.conv_decode if max(lengths) == 1 else rj.conv_prefill
        return Call(op, arrays, {"pool": pool}, {"activation": "silu"})

    def ssd(
        self,
        lengths: Sequence[int],
        model: Mamba = MAMBA_MODELS["Nemotron-3-Super"],
        z: bool = False,
        **room: Any,
    ) -> Call:
        plan = self._pool_plan(lengths, **room)
        heads, groups = self._heads(model.heads), self._heads(model.groups)
        tokens, decode = plan.capacity.tokens, max(lengths) == 1
        arrays = {
            "x": Random((tokens, heads, model.dim)),
            "dt": Random((tokens, heads), mean=0 if decode else -3),
            "A": Random((heads,), F32, low=-1 if decode else -8),
            "B": Random((tokens, groups, model.state)),
            "C": Random((tokens, groups, model.state)),
            "D": Random((heads,), F32),
            "dt_bias": Random((heads,), F32),
            "plan": plan,
        }
        if z:
            arrays["z"] = arrays["x"]
        pool = Random((plan.capacity.slots or 0, heads, model.dim, model.state), model.pool_dtype)
        if plan.capacity.speculative_tokens:
            return Call(rj.ssd_verify, arrays | {"pool": pool}, options={"dt_softplus": True})
        op = rj.ssd_decode if decode else rj.ssd_prefill
        return Call(op, arrays, {"pool": pool}, {"dt_softplus": True})

    def delta(
        self,
        lengths: Sequence[int],
        gate: str = "bounded",
        heads: int = 32,
        key_heads: int = 16,
        **room: Any,
    ) -> Call:
        """`gate` is KDA's "bounded" or "softplus", or "scalar" for Gated DeltaNet.

        Only Gated DeltaNet has `key_heads` of its own.
        """
        plan, heads = self._pool_plan(lengths, **room), self._heads(heads)
        tokens, channels = plan.capacity.tokens, () if gate == "scalar" else (128,)
        keys = Random((tokens, self._heads(key_heads) if gate == "scalar" else heads, 128))
        arrays = {
            "q": keys,
            "k": keys,
            "v": Random((tokens, heads, 128)),
            "gate": Random((tokens, heads, *channels)),
            "beta": Random((tokens, heads)),
            "A_log": Random((heads,), F32),
            "dt_bias": Random((heads, *channels), F32),
            "plan": plan,
        }
        pool = {"pool": Random((plan.capacity.slots or 0, heads, 128, 128), F32)}
        options = {"lower_bound": -5.0} if gate == "bounded" else {}
        if plan.capacity.speculative_tokens:
            return Call(rj.delta_rule_verify, arrays | pool, options=options)
        return Call(
            rj.delta_rule_decode if max(lengths) == 1 else rj.delta_rule_prefill,
            arrays,
            pool,
            options,
        )

    def commit(self, requests: int, window: int, **room: Any) -> Call:
        """After a KDA verify, with from one to all of each request's tokens accepted."""
        verify = self.delta([window] * requests, window=window, **room)
        pool, plan, channels = verify.arrays["pool"], verify.arrays["plan"], self._less(12288)
        records = jax.eval_shape(
            functools.partial(verify.op, **verify.options), **verify.shapes()[1]
        )[1]
        arrays = {
            "records": jax.tree.map(lambda x: Random(x.shape, x.dtype, low=-1), records),
            "conv_window": Random((plan.capacity.requests, 3 + window, channels)),
            "plan": plan,
            "accepted": 1 + np.arange(plan.capacity.requests, dtype=np.int32) % window,
        }
        return Call(
            rj.recoverssm_commit,
            arrays,
            {"pool": pool, "conv_pool": Random((pool.shape[0], 3, channels))},
        )

    def export(self, lengths: Sequence[int]) -> Call:
        size, heads, channels = len(lengths), self._heads(32), self._less(12288)
        arrays = {
            "raw_qkv": Random((sum(lengths), channels)),
            "checkpoint": Random((size, heads, 128, 128), F32),
            "cu_seqlens": np.cumsum([0, *lengths], dtype=np.int32),
            "checkpoint_offsets": np.array(lengths, np.int32) // 16 * 16,
            "checkpoint_slots": scattered(size, size + 1).astype(np.int32),
        }
        pools = {
            "pool": Random((size + 1, heads, 128, 128), F32),
            "conv_pool": Random((size + 1, 3, channels)),
        }
        return Call(rj.export_checkpoints, arrays, pools)

    def state_passing(self) -> Call:
        heads = self._heads(128)
        arrays = {
            "states": Random((128, heads, 8192), F32),
            "dA_cumsum": Random((heads, 128, 128), F32, low=-1),
            "seq_idx": np.repeat(np.arange(8, dtype=np.int32), 16),
            "initial_state": Random((8, heads, 8192), F32),
        }
        return Call(rj.ssd_state_passing, arrays)

    def norm(self, tokens: int) -> Call:
        rows = Random((self._less(tokens), 8192))
        arrays = {"x": rows, "gate": rows, "weight": Random((8192,))}
        return Call(rj.gated_rms_norm, arrays, options={"group_size": 1024})

    def _pool_plan(
        self,
        lengths: Sequence[int],
        pool: int = 1,
        checkpoints: bool = False,
        window: int | None = None,
        **room: Any,
    ) -> rj.Plan:
        """Every request resumes from its own slot. `pool` multiplies the number of slots."""
        size = len(lengths)
        lengths = list(lengths) if window else [self._less(n) for n in lengths]
        slots = size * (pool + checkpoints) + 1
        order = scattered(slots - 1, slots)
        return rj.plan_batch(
            lengths,
            computed=[1] * size,
            slots=order[:size],
            checkpoint_offsets=[(n - 1) // 16 * 16 for n in lengths] if checkpoints else None,
            checkpoint_slots=order[-size:] if checkpoints else None,
            speculative=True if window else None,
            capacity=self._capacity(
                lengths, **room, slots=slots, checkpoints=checkpoints, speculative_tokens=window
            ),
        )
