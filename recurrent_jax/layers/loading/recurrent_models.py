"""Reads the Mamba-2, Gated DeltaNet and KDA layers of each model from its config."""

import dataclasses
import math
from typing import Any

from recurrent_jax.layers.delta import KDA, GatedDeltaNet
from recurrent_jax.layers.loading.options import Options
from recurrent_jax.layers.loading.recipes import (
    Recipe,
    Source,
    Sources,
    bare,
    fused,
    modules,
    scaled,
    suffixed,
)
from recurrent_jax.layers.mamba2 import Mamba2
from recurrent_jax.ops.checks import number
from recurrent_jax.ops.delta.api import checked_bound

_NO_LIMIT = 0.0, math.inf
_MAMBA_INPUTS = "z", "x", "B", "C", "dt"  # The parts of the stored `in_proj`, in order.
_QKV = {
    **modules(q_proj="q_proj", k_proj="k_proj", v_proj="v_proj", beta_proj="b_proj"),
    **modules(q_conv="q_conv1d", k_conv="k_conv1d", v_conv="v_conv1d"),
    **modules(norm="o_norm", out_proj="o_proj"),
    **bare("A_log", "dt_bias"),
}


def mamba2(config: Options, index: int) -> Recipe:
    config.fixed(hidden_act="silu")
    config.layer_type(index, ["linear_attention"], "linear_attention")
    # transformers always gates and then norms, whatever these say.
    config.skip("rms_norm", "norm_before_gate")
    config.skip("expand")  # The heads say the same.
    layer = Mamba2(
        hidden=config.size("hidden_size"),
        heads=config.size("num_heads"),
        dim=config.size("head_dim"),
        state=config.size("state_size"),
        groups=config.size("n_groups"),
        taps=config.size("conv_kernel", 4),
        dt_limit=config.items("time_step_limit", _NO_LIMIT),
        bias=config.flag("use_bias", False),
        conv_bias=config.flag("use_conv_bias", True),
        eps=config.number("layer_norm_epsilon", 1e-5),
    )
    return Recipe(layer, "mixer", _mamba_sources(layer))


def nemotron_h(config: Options) -> Recipe:
    """Some entries have an older name too, which wins."""
    config.fixed(mamba_hidden_act="silu")
    config.skip("expand", "mamba_expand", "mamba_proj_bias")  # transformers reads none of them.
    layer = Mamba2(
        hidden=config.size("hidden_size"),
        heads=config.size("mamba_num_heads"),
        dim=config.size("mamba_head_dim"),
        state=config.size("ssm_state_size"),
        groups=config.size("mamba_n_groups", config.size("n_groups", 8)),
        taps=config.size("mamba_d_conv", config.size("conv_kernel", 4)),
        dt_limit=config.items("mamba_dt_limit", config.items("time_step_limit", _NO_LIMIT)),
        bias=config.flag("use_bias", False),
        conv_bias=config.flag("mamba_conv_bias", config.flag("use_conv_bias", True)),
        eps=config.number("layer_norm_epsilon", 1e-5),
    )
    config.fixed(mamba_num_groups=layer.groups, mamba_state_dim=layer.state)
    return Recipe(layer, "mixer", _mamba_sources(layer))


def granite(config: Options) -> Recipe:
    bias, eps = config.flag("mamba_proj_bias", False), config.number("rms_norm_eps", 1e-6)
    layer = _hybrid_mamba(config, None, bias=bias, eps=eps)
    return Recipe(layer, "mamba", _mamba_sources(layer))


def falcon_h1(config: Options) -> Recipe:
    biases = _MAMBA_INPUTS * config.flag("mamba_proj_bias", False)
    layer = _hybrid_mamba(
        config,
        config.size("mamba_d_ssm", None),
        bias=biases + ("out",) * config.flag("projectors_bias", False),
        eps=config.number("rms_norm_eps", 1e-5),
        norm=config.flag("mamba_rms_norm", False),
        norm_before_gate=config.flag("mamba_norm_before_gate", False),
    )
    name, given = config.name("ssm_multipliers"), config.items("ssm_multipliers", [1] * 5)
    if len(given) != len(_MAMBA_INPUTS):
        raise ValueError(f"{name} must have a factor for each of {_MAMBA_INPUTS}, got {given}")
    factors = {f"{x}_proj": number(name, n) for x, n in zip(_MAMBA_INPUTS, given, strict=True)}
    sources = scaled(_mamba_sources(layer), config.factor("ssm_in_multiplier"), **factors)
    return Recipe(layer, "mamba", scaled(sources, out_proj=config.factor("ssm_out_multiplier")))


def _hybrid_mamba(config: Options, inner: int | None, **options: Any) -> Mamba2:
    """Reads the entries that Granite and Falcon-H1 share. `inner` is that of all the heads."""
    config.fixed(hidden_act="silu")
    hidden, heads = config.size("hidden_size"), config.size("mamba_n_heads")
    usual = (inner or config.size("mamba_expand") * hidden) // heads
    is_given = config.get("mamba_d_head", "auto") != "auto"
    return Mamba2(
        hidden=hidden,
        heads=heads,
        dim=config.size("mamba_d_head") if is_given else usual,
        state=config.size("mamba_d_state"),
        groups=config.size("mamba_n_groups", 1),
        taps=config.size("mamba_d_conv", 4),
        dt_limit=config.items("time_step_limit", _NO_LIMIT),
        conv_bias=config.flag("mamba_conv_bias", not config.is_null("mamba_conv_bias")),
        **options,
    )


def _mamba_sources(layer: Mamba2) -> Sources:
    streams = layer._streams()
    sources = fused("in_proj", suffixed({"z": streams["x"], **streams, "dt": layer.heads}, "proj"))
    sources |= fused("conv1d", suffixed(streams, "conv"))
    return sources | modules(norm="norm", out_proj="out_proj") | bare("dt_bias", "A_log", "D")


def qwen3_5(config: Options) -> Recipe:
    layer, sources = _qwen_delta(config)
    sources |= fused("in_proj_qkv", suffixed(layer._streams(), "proj"))
    sources |= modules(z_proj="in_proj_z", gate_proj="in_proj_a", beta_proj="in_proj_b")
    return Recipe(layer, "linear_attn", sources)


def qwen3_next(config: Options) -> Recipe:
    """Its projections are stored by key head, each with the value heads that share it."""
    layer, sources = _qwen_delta(config)
    keys = layer.key_heads or layer.heads
    own = {name: size // keys for name, size in layer._streams().items()}
    sources |= fused("in_proj_qkvz", suffixed({**own, "z": own["v"]}, "proj"), keys)
    gates = dict.fromkeys(("beta_proj", "gate_proj"), layer.heads // keys)
    return Recipe(layer, "linear_attn", sources | fused("in_proj_ba", gates, keys))


def _qwen_delta(config: Options) -> tuple[GatedDeltaNet, Sources]:
    config.fixed(hidden_act="silu", output_gate_type="silu")
    layer = GatedDeltaNet(
        hidden=config.size("hidden_size"),
        heads=config.size("linear_num_value_heads"),
        key_heads=config.size("linear_num_key_heads"),
        key_dim=config.size("linear_key_head_dim"),
        value_dim=config.size("linear_value_head_dim"),
        taps=config.size("linear_conv_kernel_dim", 4),
        eps=config.number("rms_norm_eps", 1e-6),
    )
    sources = fused("conv1d", suffixed(layer._streams(), "conv"))
    return layer, sources | modules(norm="norm", out_proj="out_proj") | bare("dt_bias", "A_log")


def olmo_hybrid(config: Options) -> Recipe:
    config.fixed(hidden_act="silu", linear_use_gate=True)
    hidden, heads = config.size("hidden_size"), config.size("num_attention_heads")
    key_heads = config.size("linear_num_key_heads", heads)
    key_dim = config.size("linear_key_head_dim", int(0.75 * hidden / key_heads))
    layer = GatedDeltaNet(
        hidden=hidden,
        heads=config.size("linear_num_value_heads", heads),
        key_heads=key_heads,
        key_dim=key_dim,
        value_dim=config.size("linear_value_head_dim", 2 * key_dim),
        taps=config.size("linear_conv_kernel_dim", 4),
        negative_eigenvalues=config.flag("linear_allow_neg_eigval", True),
        eps=1e-5,
    )
    # transformers joins the three filters as it loads, and saves them again in equal thirds.
    thirds = tuple(f"{name}_conv1d.weight" for name in "qkv")
    filters = fused("conv1d", suffixed(layer._streams(), "conv"))
    sources = {name: dataclasses.replace(x, name=thirds) for name, x in filters.items()}
    sources |= modules(gate_proj="a_proj", z_proj="g_proj")
    return Recipe(layer, "linear_attn", _QKV | sources)


def kimi_delta(config: Options, is_k3: bool) -> Recipe:
    own = config.child("linear_attn_config")
    heads = own.size("num_heads", config.size("linear_num_heads", 32))
    dim = own.size("head_dim", config.size("linear_head_dim", 128))
    layer = KDA(
        hidden=config.size("hidden_size"),
        heads=heads,
        key_dim=dim,
        value_dim=dim,
        taps=own.size("short_conv_kernel_size", config.size("linear_conv_kernel_dim", 4)),
        eps=config.number("rms_norm_eps", 1e-5),
    )
    sources = _QKV | {"dt_bias": Source("dt_bias", shape=(heads * dim,))}
    sources |= modules(gate_down="f_a_proj", gate_proj="f_b_proj")
    if not is_k3:
        config.fixed(hidden_act="silu")  # In Kimi-K3, that is only the MLPs' activation.
        return Recipe(layer, "self_attn", sources | modules(z_down="g_a_proj", z_proj="g_b_proj"))
    # As in vLLM, the norm's epsilon is fixed, and entries of `A_log` past the heads are padding.
    bound = own.get("gate_lower_bound", None, checked_bound)
    layer = dataclasses.replace(layer, lower_bound=bound, full_rank_gate=True, eps=1e-5)
    sources |= modules(z_proj="g_proj") | {"A_log": Source("A_log", rows=slice(heads))}
    return Recipe(layer, "self_attn", sources)
