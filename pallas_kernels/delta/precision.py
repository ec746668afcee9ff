"""Decides whether the delta rule's chunked kernels can round their intermediates to bfloat16.

A token multiplies the state's part along its key by 1 − β·|k̂|². While that is not negative, an
error made at one token fades with the next similar key. A negative factor is a reflection: over a
run of similar keys, the terms of a chunk's sums alternate in sign and cancel, and their rounding
errors add up instead. Such calls multiply in float32, as do float16 ones, for the sake of range.
"""

import dataclasses
from collections.abc import Callable
from typing import TypeVar

import jax.numpy as jnp
from jax import Array, lax

from pallas_kernels.batch.table import Batch
from pallas_kernels.common.indexing import iota
from pallas_kernels.delta.inputs import DeltaInputs, Rule

_Result = TypeVar("_Result")

_PROJECTION = 1 + 1 / 32  # The largest β·|k̂|² that is no reflection, with room for rounded keys.


def may_reflect(rule: Rule) -> bool:
    """Whether the activations allow a β·|k̂|² above 1."""
    return rule.beta_range > 1 or not (rule.activate_beta and rule.normalize)


def is_always_wide(inputs: DeltaInputs, rule: Rule) -> bool:
    """Whether the dtype or the options call for float32, whatever the values are."""
    return inputs.v.dtype != jnp.bfloat16 or rule.beta_range > 1


def at_enough_precision(
    run: Callable[[Rule], _Result], inputs: DeltaInputs, batch: Batch, rule: Rule
) -> _Result:
    """Calls `run` with `Rule.wide` set as the operands need.

    If β or the keys come activated, only their values can tell, so the device makes the choice.
    """
    wide = dataclasses.replace(rule, wide=True)
    if is_always_wide(inputs, rule):
        return run(wide)
    if not may_reflect(rule):
        return run(rule)
    result: _Result = lax.cond(_reflects(inputs, batch, rule), lambda: run(wide), lambda: run(rule))
    return result


def _reflects(inputs: DeltaInputs, batch: Batch, rule: Rule) -> Array:
    """Whether any token of the batch reflects the state."""
    tokens, key_heads, _ = inputs.k.shape
    strength = rule.strength(inputs.beta.astype(jnp.float32)).reshape(tokens, key_heads, -1)
    if not rule.normalize:
        strength *= jnp.sum(jnp.square(inputs.k.astype(jnp.float32)), axis=-1, keepdims=True)
    return jnp.any((strength > _PROJECTION) & (iota(tokens) < batch.tokens)[:, None, None])
