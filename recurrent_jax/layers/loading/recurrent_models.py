"""Reads Mamba-2, KDA and Gated DeltaNet layers from their models' configs."""

import math

from recurrent_jax.layers.delta import KDA, GatedDeltaNet
from recurrent_jax.layers.loading.options import Options
from recurrent_jax.layers.loading.recipes import Recipe, Source, bare, fused, modules, suffixed
from recurrent_jax.layers.mamba2 import Mamba2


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
        dt_limit=config.items("time_step_limit", (0.0, math.inf)),
        bias=config.flag("use_bias", False),
        conv_bias=config.flag("use_conv_bias", True),
        eps=config.number("layer_norm_epsilon", 1e-5),
    )
    streams = layer._streams()
    sources = fused("in_proj", suffixed({"z": streams["x"], **streams, "dt": layer.heads}, "proj"))
    sources |= fused("conv1d", suffixed(streams, "conv"))
    sources |= modules(norm="norm", out_proj="out_proj") | bare("dt_bias", "A_log", "D")
    return Recipe(layer, "mixer", sources)


def qwen_delta(config: Options) -> Recipe:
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
    sources = fused("in_proj_qkv", suffixed(layer._streams(), "proj"))
    sources |= fused("conv1d", suffixed(layer._streams(), "conv"))
    sources |= modules(z_proj="in_proj_z", gate_proj="in_proj_a", beta_proj="in_proj_b")
    sources |= modules(norm="norm", out_proj="out_proj") | bare("dt_bias", "A_log")
    return Recipe(layer, "linear_attn", sources)


def kimi_delta(config: Options) -> Recipe:
    config.fixed(hidden_act="silu")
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
    sources = {
        **modules(q_proj="q_proj", k_proj="k_proj", v_proj="v_proj", beta_proj="b_proj"),
        **modules(q_conv="q_conv1d", k_conv="k_conv1d", v_conv="v_conv1d"),
        **modules(gate_down="f_a_proj", gate_proj="f_b_proj", z_down="g_a_proj", z_proj="g_b_proj"),
        **modules(norm="o_norm", out_proj="o_proj"),
        "A_log": [Source("A_log", shape=(1, 1, heads, 1))],
        "dt_bias": [Source("dt_bias", shape=(heads * dim,))],
    }
    return Recipe(layer, "self_attn", sources)
