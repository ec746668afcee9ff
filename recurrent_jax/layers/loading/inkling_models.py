"""Reads Inkling's layers from its config."""

import numpy as np

from recurrent_jax.layers.inkling import Inkling
from recurrent_jax.layers.loading.options import Options
from recurrent_jax.layers.loading.recipes import Recipe, Source, modules


def inkling(config: Options, index: int) -> Recipe:
    config.fixed(use_sconv=True)
    config.skip("number_of_conv_states")
    local_ids = config.items("local_layer_ids", None)
    usual = (index + 1) % 6 if local_ids is None else index in local_ids
    kinds = "hybrid", "hybrid_sliding"
    local = config.layer_type(index, kinds, kinds[bool(usual)]) == "hybrid_sliding"
    sizes = {"heads": "num_attention_heads", "kv_heads": "num_key_value_heads", "dim": "head_dim"}
    config.skip(*sizes.values(), *(f"swa_{key}" for key in sizes.values()))
    window = config.size("sliding_window", config.size("sliding_window_size", 512))
    extent, floor = config.size("rel_extent", 1024), config.number("log_scaling_n_floor", None)
    if config.get("log_scaling_alpha", None) == 0:
        floor, alpha = None, Inkling.log_alpha
    else:
        alpha = config.number("log_scaling_alpha", 0.1)
    layer = Inkling(
        hidden=config.size("hidden_size"),
        **{field: config.size("swa_" * local + key) for field, key in sizes.items()},
        window=window if local else None,
        extent=window if local else extent,
        features=config.size("d_rel", 16),
        taps=config.size("sconv_kernel_size", config.size("conv_kernel_size", 4)),
        log_floor=None if local else floor,
        log_alpha=alpha,
        eps=config.number("rms_norm_eps", 1e-6),
    )
    # The multimodal model keeps the names of its first release.
    if config.get("model_type") == "inkling_mm_model":
        module, conv, names = "attn", "sconv", ["wq_du", "wk_dv", "wv_dv", "wr_du", "wo_ud"]
    else:
        module, conv, names = "self_attn", "sconv.conv1d", [f"{name}_proj" for name in "qkvro"]
    sources = modules(k_conv=f"k_{conv}", v_conv=f"v_{conv}", out_proj=names.pop())
    sources |= modules(q_norm="q_norm", k_norm="k_norm")
    sources["rel_proj"] = Source("rel_logits_proj.proj", shape=(layer.features, layer.extent))
    parts = [
        Source(f"{name}.weight", rows=np.ones(width, bool))
        for name, width in zip(names, layer._widths(), strict=True)
    ]
    return Recipe(layer, module, {**sources, "qkvr_proj": parts})
