"""The demo's model: one layer of each family, on random inputs."""

import dataclasses
from collections.abc import Callable
from typing import Any, TypeAlias

import jax.numpy as jnp

import recurrent_jax as rj
from recurrent_jax.demo.arrays import DRAFTS, Arrays, Sizes

_Ops: TypeAlias = tuple[Callable[..., Any], ...]
_PREFILL: _Ops = (rj.conv_prefill, rj.ssd_prefill, rj.delta_rule_prefill)
_DECODE: _Ops = (rj.conv_decode, rj.ssd_decode, rj.delta_rule_decode)
_VERIFY: _Ops = (rj.conv_verify, rj.ssd_verify, rj.delta_rule_verify)


@dataclasses.dataclass
class Step:
    """One step. It gathers each op's outputs, and the names of the pools that the op writes."""

    sizes: Sizes
    backend: rj.Backend
    weights: Arrays
    inputs: Arrays
    pools: Arrays
    plan: rj.Plan
    outputs: Arrays = dataclasses.field(default_factory=dict)
    writes: dict[str, list[str]] = dataclasses.field(default_factory=dict)

    def run(self) -> None:
        """Runs every family's ops for this step.

        A speculative step skips attention, which needs no op of its own to speculate.
        """
        self._recurrences()
        if self.plan.capacity.speculative_tokens is None:
            self._attention()
            self._mla()
            self._inkling()

    def _output(self, op: Callable[..., Any], *arrays: Any, **options: Any) -> Any:
        self.outputs[op.__name__] = op(*arrays, **options, backend=self.backend)
        return self.outputs[op.__name__]

    def _update(self, op: Callable[..., Any], **pools: Any) -> None:
        self.pools = self.pools | pools
        self.writes.setdefault(op.__name__, []).extend(pools)

    def _recurrences(self) -> None:
        sizes, weights, inputs, plan = self.sizes, self.weights, self.inputs, self.plan
        tokens, speculating = plan.capacity.tokens, plan.capacity.speculative_tokens is not None
        decoding = plan.capacity.tokens_per_request == 1
        conv, ssd, kda = _DECODE if decoding else _VERIFY if speculating else _PREFILL
        records = {}

        def recur(op: Callable[..., Any], pool: str, *arrays: Any, **options: Any) -> Any:
            y, state = op(*arrays, self.pools[pool], plan, **options, backend=self.backend)
            if speculating:
                records[pool] = state
            else:
                self._update(op, **{pool: state})
            self.outputs[op.__name__] = y
            return y

        mixed = recur(conv, "conv", inputs["xBC"], weights["conv"], activation="silu")
        x, b, c = jnp.split(mixed, [sizes.inner, sizes.inner + sizes.groups * sizes.state], axis=1)
        x = x.reshape(tokens, sizes.ssd_heads, sizes.ssd_dim)
        b, c = (m.reshape(tokens, sizes.groups, sizes.state) for m in (b, c))
        options = {"D": weights["D"], "dt_bias": weights["dt_bias"], "dt_softplus": True}
        y = recur(ssd, "ssd", x, inputs["dt"], weights["A"], b, c, **options).reshape(tokens, -1)
        group = sizes.inner // sizes.groups
        self._output(rj.gated_rms_norm, y, inputs["z"], weights["norm"], group_size=group)
        gate = {"A_log": weights["A_log"], "dt_bias": weights["gate_bias"]}
        recur(kda, "kda", *inputs["kda"], inputs["beta"], **gate)

        if speculating:
            accepted = 1 + jnp.arange(plan.capacity.requests) % (1 + DRAFTS)  # A sampler's choice.
            commit, pools, backend = rj.recoverssm_commit, self.pools, self.backend
            mamba = (records["ssd"], records["conv"], pools["ssd"], pools["conv"])
            states, histories = commit(*mamba, plan, accepted, backend=backend)
            delta, _ = commit(
                records["kda"], None, pools["kda"], None, plan, accepted, backend=backend
            )
            self._update(commit, ssd=states, conv=histories, kda=delta)

    def _attention(self) -> None:
        new, plan = self.inputs["kv"], self.plan
        caches = rj.write_kv_cache(
            new[0], new[1], self.pools["kv"][0], self.pools["kv"][1], plan, backend=self.backend
        )
        self._update(rj.write_kv_cache, kv=list(caches))
        self._output(rj.paged_attention, self.inputs["q"], *caches, plan, window=self.sizes.window)

    def _mla(self) -> None:
        sizes, plan, (latent, rope_key) = self.sizes, self.plan, self.inputs["latent"]
        cache = rj.write_latent_cache(
            latent, rope_key, self.pools["latent"], plan, backend=self.backend
        )
        self._update(rj.write_latent_cache, latent=cache)
        operands, rope_dim = (self.inputs["mla_q"], self.weights["up"], cache), sizes.rope_dim
        if plan.capacity.tokens_per_request != 1:
            self._output(rj.mla_prefill, *operands, plan, rope_dim=rope_dim, window=sizes.window)
            return
        self._output(rj.mla_decode, *operands, plan, rope_dim=rope_dim, window=sizes.window)
        picks = plan.positions[:, None] - 2 * jnp.arange(sizes.top_k)  # An indexer's choice.
        rows = self._output(rj.sparse_mla_rows, picks, plan, cache)
        self._output(rj.sparse_mla, *operands, *rows, rope_dim=rope_dim)

    def _inkling(self) -> None:
        weights, prepare = self.weights, rj.qkvr_prep
        fixed = (*weights["kv_convs"], *weights["qk_norms"], weights["rel_proj"])
        arrays = (self.inputs["qkvr"], *fixed, *self.pools["inkling"], self.plan)
        q, rel, *caches = self._output(prepare, *arrays, heads=self.sizes.heads, logits=False)
        self.outputs[prepare.__name__] = q, rel
        self._update(prepare, inkling=caches)
        self._output(rj.relative_attention, q, rel, *caches[1:], self.plan)
