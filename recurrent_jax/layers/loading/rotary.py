"""Builds a `Rope` from the options of `config.json`, in their old spelling or their new."""

import math

import numpy as np

from recurrent_jax.layers.loading.options import Options
from recurrent_jax.layers.rope import Rope, frequencies

_KINDS = "default", "linear", "llama3", "yarn"
_CONTEXT, _SHARE = "original_max_position_embeddings", "partial_rotary_factor"
# Each kind of scaling reads its own options, and the others have no effect on it.
_SCALING = (
    *("factor", _CONTEXT, "low_freq_factor", "high_freq_factor", "beta_fast", "beta_slow"),
    *("truncate", "attention_factor", "mscale", "mscale_all_dim", "finetuned"),
)


def rope_options(config: Options) -> Options:
    """Returns the RoPE options. `rope_scaling` replaces `rope_parameters`, unless it is empty."""
    config.skip("rope_parameters")
    return config.child("rope_scaling" if config.get("rope_scaling", None) else "rope_parameters")


def skip_rope(config: Options) -> None:
    """Accepts the RoPE options of a model without RoPE, where they have no effect."""
    config.skip("rope_theta", "rope_scaling", "rope_parameters", _SHARE, "rope_interleave")


def whole_rope(config: Options) -> None:
    """Refuses a partial RoPE for a model whose heads transformers always rotates whole.

    Other libraries follow `partial_rotary_factor` there, so the config would be ambiguous.
    """
    for options in (config, rope_options(config)):
        options.fixed(partial_rotary_factor=1)


def turned_dim(config: Options, own: Options, dim: int) -> int:
    """Returns how many of a head's `dim` channels are rotated."""
    config.skip(_SHARE)
    own.not_null(_SHARE)
    source = own if _SHARE in own else config
    turned = int(dim * source.number(_SHARE, 1))
    if turned % 2 or not 0 < turned <= dim:
        raise NotImplementedError(
            f"{source.name(_SHARE)} and head_dim turn {turned} of a head's {dim} channels, and "
            "only one or more whole pairs of them can turn"
        )
    return turned


def read_rope(
    config: Options, own: Options, dim: int, *, theta: float = 10000.0, interleaved: bool = False
) -> Rope:
    """Builds a layer's `Rope` from its own options, `own`. `theta` is the model's default."""
    own.not_null("rope_theta")
    if "rope_theta" not in own:
        config.not_null("rope_theta")
    theta, kind = own.number("rope_theta", theta), _kind(own)
    own.skip(*_SCALING)
    if kind == "default":
        return Rope(dim=dim, theta=theta, interleaved=interleaved)
    kept, gain = np.zeros(dim // 2), 1.0  # How much of each pair's own rate is kept.
    if kind == "linear":
        factor = own.number("factor")
    else:
        longest = config.size("max_position_embeddings")
        context = config.size(_CONTEXT, own.size(_CONTEXT, longest))
        turns = context * frequencies(dim, theta) / (2 * math.pi)  # In the original context.
        if kind == "llama3":
            factor = own.number("factor")
            low, high = own.number("low_freq_factor"), own.number("high_freq_factor")
            kept = np.interp(turns, (low, max(low, high)), (0, 1))
        else:
            factor = longest / context if own.is_null("factor") else own.number("factor")
            kept, gain = _yarn_ramp(own, turns[0], theta, dim), _yarn_gain(own, factor)
    stretch = tuple(1 / (kept + (1 - kept) / factor))
    return Rope(dim=dim, theta=theta, interleaved=interleaved, stretch=stretch, gain=gain)


def score_gain(own: Options) -> float:
    """Returns the factor that DeepSeek's scaled RoPE puts on whole scores."""
    weight = _kind(own) != "default" and _unless_zero(own, "mscale_all_dim", 0)
    return _magnitude(own.number("factor"), weight) ** 2 if weight else 1.0


def _kind(own: Options) -> str:
    own.skip("type")
    key = "rope_type" if "rope_type" in own else "type"
    if (kind := own.get(key, "default")) not in _KINDS:
        raise NotImplementedError(
            f"{own.name(key)} is {kind!r}, and these are implemented: {', '.join(_KINDS)}"
        )
    return str(kind)


def _yarn_ramp(own: Options, most_turns: float, theta: float, dim: int) -> np.ndarray:
    """Returns YaRN's ramp: 1 at the pair that turns `beta_fast` times, and 0 at `beta_slow`."""
    limits = np.array([_unless_zero(own, "beta_fast", 32), _unless_zero(own, "beta_slow", 1)])
    first, last = (dim / 2 * np.log(most_turns / limits) / math.log(theta)).tolist()
    if own.flag("truncate", not own.is_null("truncate")):
        first, last = math.floor(first), math.ceil(last)
    first, last = max(first, 0), min(last, dim - 1)
    # A very short or very long context puts `last` before `first`, and the ramp runs backwards.
    ramp: np.ndarray = np.clip((np.arange(dim // 2) - first) / (last - first or 1e-3), 0, 1)
    return 1 - ramp


def _yarn_gain(own: Options, factor: float) -> float:
    weights = [_unless_zero(own, key, 0) for key in ("mscale", "mscale_all_dim")]
    turned, whole = weights if all(weights) else (1, 0)
    usual = _magnitude(factor, turned) / _magnitude(factor, whole)
    return float(own.number("attention_factor", usual))


def _magnitude(factor: float, weight: float) -> float:
    return 1 + weight * math.log(max(factor, 1)) / 10


def _unless_zero(own: Options, key: str, default: float) -> float:
    """Reads a positive number, for which 0 means the default."""
    return float(own.number(key)) if own.get(key, 0) else default
