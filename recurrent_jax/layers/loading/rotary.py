"""A `Rope` from the options of `config.json`, in their old spelling or their new."""

import math

import numpy as np

from recurrent_jax.layers.loading.options import Options
from recurrent_jax.layers.rope import Rope, frequencies


def rope_options(config: Options) -> Options:
    return config.child("rope_scaling" if "rope_scaling" in config else "rope_parameters")


def read_rope(
    config: Options, own: Options, dim: int, *, theta: float = 10000.0, interleaved: bool = False
) -> Rope:
    """`own` holds the layer's RoPE options, and `theta` is the model's default."""
    theta = own.number("rope_theta", theta)
    kind = own.get("rope_type", own.get("type", "default"))
    kept, factor, gain = np.ones(dim // 2), 1.0, 1.0  # How much of each pair's own rate is kept.
    if kind not in ("default", "linear", "llama3", "yarn"):
        raise NotImplementedError(
            f"{own.name('rope_type')} is {kind!r}, and only default, linear, llama3 and yarn are "
            "implemented"
        )
    if kind != "default":
        kept, factor = 0 * kept, own.number("factor")
    if kind in ("llama3", "yarn"):
        key = "original_max_position_embeddings"
        context = own.size(key, None) or config.size("max_position_embeddings")
        turns = context * frequencies(dim, theta) / (2 * math.pi)  # In the original context.
        if kind == "llama3":
            bounds = own.number("low_freq_factor"), own.number("high_freq_factor")
            kept = np.interp(turns, bounds, (0, 1))
        else:
            kept, gain = _yarn_ramp(own, turns[0], theta, dim), _yarn_gain(own)
    stretch = None if kind == "default" else tuple(1 / (kept + (1 - kept) / factor))
    return Rope(dim=dim, theta=theta, interleaved=interleaved, stretch=stretch, gain=gain)


def score_gain(own: Options) -> float:
    """What DeepSeek's YaRN multiplies whole scores by."""
    weight = own.get("mscale_all_dim", 0) and own.number("mscale_all_dim")
    return _magnitude(own, weight) ** 2 if weight else 1.0


def _yarn_ramp(own: Options, most_turns: float, theta: float, dim: int) -> np.ndarray:
    """From 1 at the pair that turns `beta_fast` times, to 0 at that of `beta_slow`."""
    limits = np.array([own.number("beta_fast", 32), own.number("beta_slow", 1)])
    first, last = dim / 2 * np.log(most_turns / limits) / math.log(theta)
    if own.flag("truncate", True):
        first, last = math.floor(first), math.ceil(last)
    first, last = max(first, 0), min(last, dim - 1)
    return np.interp(np.arange(dim // 2), (first, max(last, first + 1e-3)), (1, 0))


def _yarn_gain(own: Options) -> float:
    weights = [own.get(key, 0) and own.number(key) for key in ("mscale", "mscale_all_dim")]
    turned, whole = weights if all(weights) else (1, 0)
    return float(own.number("attention_factor", _magnitude(own, turned) / _magnitude(own, whole)))


def _magnitude(own: Options, weight: float) -> float:
    return 1 + weight * math.log(max(own.number("factor"), 1)) / 10
