"""The benchmark's workloads. `peers/calls.py` gives the peers the same shapes and distributions."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import recurrent_jax as rj
from benchmarks.calls import Call, Random
from benchmarks.lengths import LENGTHS

F32 = jnp.float32
PAGE_SIZE = 128


@dataclasses.dataclass(frozen=True)
class Builder:
    """Makes calls. `shrink` divides their lengths and heads, for devices slower than a GPU."""

    shrink: int = 1

    def conv(self, lengths: Sequence[int], **room: Any) -> Call:
        plan, channels = self._pool_plan(lengths, **room), self._less(10240)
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

    def ssd(self, lengths: Sequence[int], **room: Any) -> Call:
        plan, heads, groups = self._pool_plan(lengths, **room), self._less(128), self._less(8)
        tokens, decode = plan.capacity.tokens, max(lengths) == 1
        arrays = {
            "x": Random((tokens, heads, 64)),
            "dt": Random((tokens, heads), mean=0 if decode else -3),
            "A": Random((heads,), F32, low=-1 if decode else -8),
            "B": Random((tokens, groups, 128)),
            "C": Random((tokens, groups, 128)),
            "D": Random((heads,), F32),
            "dt_bias": Random((heads,), F32),
            "plan": plan,
        }
        pool = Random((plan.capacity.slots or 0, heads, 64, 128), F32)
        if plan.capacity.speculative_tokens:
            return Call(rj.ssd_verify, arrays | {"pool": pool}, options={"dt_softplus": True})
        op = rj.ssd_decode if decode else rj.ssd_prefill
        return Call(op, arrays, {"pool": pool}, {"dt_softplus": True})

    def delta(self, lengths: Sequence[int], gate: str = "bounded", **room: Any) -> Call:
        """`gate` is KDA's "bounded" or "softplus", or "scalar" for Gated DeltaNet."""
        plan, heads = self._pool_plan(lengths, **room), self._less(32)
        tokens, channels = plan.capacity.tokens, () if gate == "scalar" else (128,)
        keys = Random((tokens, self._less(16) if gate == "scalar" else heads, 128))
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
        size, heads, channels = len(lengths), self._less(32), self._less(12288)
        arrays = {
            "raw_qkv": Random((sum(lengths), channels)),
            "checkpoint": Random((size, heads, 128, 128), F32),
            "cu_seqlens": np.cumsum([0, *lengths], dtype=np.int32),
            "checkpoint_offsets": np.array(lengths, np.int32) // 16 * 16,
            "checkpoint_slots": _scattered(size, size + 1).astype(np.int32),
        }
        pools = {
            "conv_pool": Random((size + 1, 3, channels)),
            "pool": Random((size + 1, heads, 128, 128), F32),
        }
        return Call(rj.export_checkpoints, arrays, pools)

    def state_passing(self) -> Call:
        heads = self._less(128)
        arrays = {
            "states": Random((128, heads, 8192), F32),
            "dA_cumsum": Random((heads, 128, 128), F32, low=-1),
            "seq_idx": np.repeat(np.arange(8, dtype=np.int32), 16),
            "initial_states": Random((8, heads, 8192), F32),
        }
        return Call(rj.ssd_state_passing, arrays)

    def norm(self, tokens: int) -> Call:
        rows = Random((self._less(tokens), 8192))
        arrays = {"x": rows, "gate": rows, "weight": Random((8192,))}
        return Call(rj.gated_rms_norm, arrays, options={"group_size": 1024})

    def packed(
        self, lengths: Sequence[int], heads: int, kv_heads: int, dim: int, window: int | None
    ) -> Call:
        lengths = [self._less(n) for n in lengths]
        tokens, heads, kv_heads = sum(lengths), self._less(heads), self._less(kv_heads)
        arrays = {
            "q": Random((tokens, heads, dim)),
            "k": Random((tokens, kv_heads, dim)),
            "v": Random((tokens, kv_heads, 128)),
            "plan": rj.plan_batch(lengths, capacity=self._capacity(lengths)),
        }
        return Call(rj.packed_attention, arrays, options={"window": window and self._less(window)})

    def paged(
        self, lengths: Sequence[int], context: int, *, fp8: bool = False, **room: Any
    ) -> Call:
        """Every request has `context` keys, its new tokens included."""
        lengths, context = [self._less(n) for n in lengths], self._less(context)
        width = -(-context // PAGE_SIZE)
        pages = len(lengths) * width * room.pop("pool", 1) + 1
        paging = {"pages": pages, "page_size": PAGE_SIZE, "pages_per_request": width}
        plan = rj.plan_batch(
            lengths,
            computed=[context - n for n in lengths],
            page_table=_scattered(len(lengths) * width, pages).reshape(-1, width),
            capacity=self._capacity(lengths, **room, **paging),
        )
        dtype = jnp.float8_e4m3fn if fp8 else jnp.bfloat16
        cache = Random((pages, PAGE_SIZE, self._less(8), 128), dtype)
        q = Random((plan.capacity.tokens, self._less(64), 128))
        arrays = {"q": q, "k_cache": cache, "v_cache": cache, "plan": plan}
        scales = {"k_scale": 1.0, "v_scale": 1.0} if fp8 else {}
        return Call(rj.paged_attention, arrays, options=scales)

    def cache_write(self, lengths: Sequence[int], context: int, **more: Any) -> Call:
        reader = self.paged(lengths, context, **more)
        caches = {name: reader.arrays[name] for name in ("k_cache", "v_cache")}
        plan = reader.arrays["plan"]
        new = Random((plan.capacity.tokens, *caches["k_cache"].shape[2:]))
        return Call(rj.write_kv_cache, {"k": new, "v": new, "plan": plan}, caches, reader.options)

    def _less(self, size: int) -> int:
        return -(-size // self.shrink)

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
        order = _scattered(slots - 1, slots)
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

    @staticmethod
    def _capacity(lengths: Sequence[int], spare: int = 1, **fields: Any) -> rj.Capacity:
        """`spare` multiplies the tokens and requests. Only decode bounds a request's length."""
        return rj.Capacity(
            tokens=sum(lengths) * spare,
            requests=len(lengths) * spare,
            tokens_per_request=1 if max(lengths) == 1 else None,
            **fields,
        )


def workloads(make: Builder) -> dict[str, Call]:
    even, long, ragged = LENGTHS["8x2k"], LENGTHS["1x16k"], LENGTHS["ragged"]
    return {
        "conv/prefill-8x2k": make.conv(even),
        "conv/decode-b256": make.conv([1] * 256),
        **{f"ssd_prefill/{name}": make.ssd(lengths) for name, lengths in LENGTHS.items()},
        "ssd_state_passing/8x16": make.state_passing(),
        "ssd_decode/b8": make.ssd([1] * 8),
        "ssd_decode/b256": make.ssd([1] * 256),
        **{f"kda_prefill/{name}": make.delta(lengths) for name, lengths in LENGTHS.items()},
        "kda_prefill/8x2k-softplus": make.delta(even, "softplus"),
        "gdn_prefill/8x2k": make.delta(even, "scalar"),
        "kda_decode/b8": make.delta([1] * 8),
        "kda_decode/b256": make.delta([1] * 256),
        "recoverssm/verify-b128x4": make.delta([4] * 128, window=4),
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
        "paged_attention/decode-b32-fp8": make.paged([1] * 32, 8192, fp8=True),
        "write_kv_cache/8x2k": make.cache_write(even, 2048),
    }


def _scattered(count: int, size: int) -> np.ndarray:
    """`count` distinct indices from 1 up to `size`, in random order."""
    return 1 + np.random.default_rng(0).permutation(size - 1)[:count]
