"""Says which quantised checkpoints can be read: those whose mixers are in fp8, or not quantised.

The config is judged at once. Each tensor is judged again by its dtype when it is read.
"""

import dataclasses
import re
from collections.abc import Collection, Iterator, Sequence
from typing import Any, NamedTuple

from recurrent_jax.layers.attention import Attention
from recurrent_jax.layers.loading.options import Options
from recurrent_jax.layers.loading.recipes import PREFIXES, Recipe
from recurrent_jax.layers.mla import MLA
from recurrent_jax.plans.metadata import integer

KEY = "quantization_config"
# "mxfp4" quantises only experts, whatever its config lists.
_READ = "fp8", "fbgemm_fp8", "mxfp4", "modelopt FP8", "modelopt FP8_PER_CHANNEL_PER_TOKEN"
_GROUPED = "compressed-tensors", "modelopt"
_EXCLUSIONS = (
    *("modules_to_not_convert", "ignore", "ignored_layers", "exclude", "exclude_modules"),
    "llm_int8_skip_modules",
)
# Where each tool stores the scales of an fp8 cache, within an attention module.
CACHE_SCALES = {
    "k_scale": ("k_scale", "k_proj.k_scale", "attn.k_scale", "kv_scale"),
    "v_scale": ("v_scale", "v_proj.v_scale", "attn.v_scale", "kv_scale"),
    "latent_scale": ("k_scale", "k_proj.k_scale", "kv_b_proj.k_scale", "kv_scale"),
}
# Scales for multiplying in fp8, which the layers do not.
ATTENTION_SCALES = re.compile(r".*\.(q|v|prob)_scale")
INPUT_SCALES = ("input_scale", "activation_scale")


class Quantisation(NamedTuple):
    """What `config.json` says about a checkpoint's quantised tensors."""

    method: str | None = None
    block: tuple[int, ...] | None = None  # The rows and columns that share one scale.


def read_quantisation(entries: dict[str, Any], matrices: Collection[str]) -> Quantisation:
    """Refuses a format other than fp8 that reaches any of `matrices`, the mixers' modules."""
    if not (whole := Options(entries)).get(KEY, None):
        return Quantisation()
    config = whole.child(KEY)
    if matrices and "quant_method" not in config:
        raise NotImplementedError(f"{config.name('quant_method')} is missing, so it cannot be read")
    if matrices and config.get("transform_config", None):
        raise NotImplementedError(f"{config.name('transform_config')} is not implemented")
    method = str(config.get("quant_method", "unnamed"))
    listed = config.child("config_groups")
    groups = [listed.child(name) for name in config.get("config_groups", {})]
    # GPTQ marks the modules that it leaves alone with "-:".
    excluded = [f"re:{key[2:]}" for key in config.get("dynamic", {}) if key.startswith("-:")]
    excluded += [pattern for key in _EXCLUSIONS for pattern in config.items(key, [])]
    for name, targets in _other_formats(config, method, groups):
        if reached := sorted(_matching(targets, matrices) - _matching(excluded, matrices)):
            raise NotImplementedError(
                f"{whole.name(KEY)} stores {reached[0]} as {name!r}, which is not read. Mixers "
                "must be unquantised, or in the fp8 of 'fp8', 'fbgemm_fp8', 'compressed-tensors' "
                "or 'modelopt'"
            )
    blocks = [config.items("weight_block_size", None)]
    blocks += [group.child("weights").items("block_structure", None) for group in groups]
    block = next(filter(None, blocks), ())
    sizes = tuple(integer(f"{whole.name(KEY)}'s block size", size, 1) for size in block)
    return Quantisation(method, sizes or None)


def _other_formats(
    config: Options, method: str, groups: Sequence[Options]
) -> Iterator[tuple[str, list[str]]]:
    """Yields the name of each format that is not read, and the modules that it applies to."""
    if not (groups and method in _GROUPED):
        name = f"{method} {config.get('quant_algo')}" if "quant_algo" in config else method
        # With no scheme for weights, the grouped methods touch only the cache.
        if name not in (*_READ, *_GROUPED):
            yield name, ["Linear"]
        return
    for group in groups:
        weights = group.child("weights")
        bits, kind = weights.get("num_bits", None), weights.get("type", "int")
        if bits and ((bits, kind) != (8, "float") or weights.get("group_size", 0) > 0):
            name = group.get("format", config.get("quant_algo", config.get("format", "")))
            yield f"{method} {name}".strip() + f", {bits}-bit {kind}", group.items("targets")


def _matching(patterns: Sequence[str], modules: Collection[str]) -> set[str]:
    """Finds the modules that patterns name: by class, by a regex, or by a glob of some parts."""
    if "Linear" in patterns:
        return set(modules)
    expressions = [
        f"^(?:{pattern[3:]})"
        if pattern.startswith("re:")
        else rf"(?:^|\.){'.*'.join(map(re.escape, pattern.strip('.').split('*')))}(?:\.|$)"
        for pattern in patterns
    ]
    search = re.compile("|".join(expressions) or "(?!)").search
    return {module for module in modules if any(search(prefix + module) for prefix in PREFIXES)}


def with_cache_scales(recipe: Recipe, names: Collection[str]) -> Recipe:
    """Gives an attention layer the scales for an fp8 cache, if the checkpoint stores any."""
    if not isinstance(recipe.layer, Attention | MLA):
        return recipe
    layer = dataclasses.replace(recipe.layer, cache_scales=True)
    sources = {
        ours: next((name for name in theirs if f"{recipe.module}.{name}" in names), None)
        for ours, theirs in CACHE_SCALES.items()
        if ours in layer.parameters()
    }
    if not any(sources.values()):
        return recipe
    found = {ours: stored or ours for ours, stored in sources.items()}
    return Recipe(layer, recipe.module, {**recipe.sources, **found})
