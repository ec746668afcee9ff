"""A conv layer and a recurrence behind one interface, for tests of checkpoints and speculation."""

import functools

import jax
import jax.numpy as jnp
import numpy as np

import recurrent_jax as rj
from tests import delta, oracles, ssd
from tests.support import F32, normal, pad_rows

FAMILIES = ("kda", "gdn", "ssd")
CHANNELS, HEADS, ROWS, COLUMNS = 24, 4, 20, 48


def draw(rng, family, length):
    """A request's tokens, and the parameters, which are the same on every call."""
    sizes = (
        {"dim": ROWS, "state": COLUMNS}
        if family == "ssd"
        else {"value_dim": ROWS, "key_dim": COLUMNS}
    )
    make = (
        ssd.operands if family == "ssd" else lambda rng, n, **s: delta.operands(rng, family, n, **s)
    )
    tokens, params = make(rng, length, **sizes)[0], make(np.random.default_rng(0), 1, **sizes)[1]
    return tokens | {"raw": normal(rng, length, CHANNELS)}, params


def options(family):
    return {"dt_softplus": True} if family == "ssd" else {}


WEIGHT = normal(np.random.default_rng(0), CHANNELS, 4)


def plain(family, tokens, params):
    """From zero states, in float64: the outputs side by side, the state and the conv history."""
    tokens, state = dict(tokens), np.zeros((HEADS, ROWS, COLUMNS))
    mixed, history = oracles.conv(tokens.pop("raw"), WEIGHT, np.zeros((3, CHANNELS), F32))
    oracle = oracles.ssd if family == "ssd" else oracles.delta_rule
    y, state = oracle(**tokens, **params, state=state, **options(family))
    return np.concatenate([y.reshape(len(y), -1), mixed], axis=1), state, history.astype(F32)


def blank_pools(*leading):
    shapes = (HEADS, ROWS, COLUMNS), (3, CHANNELS)
    return tuple(jnp.full((*leading, *shape), jnp.nan, jnp.float32) for shape in shapes)


def pack(pieces, capacity):
    return jax.tree.map(lambda *x: pad_rows(np.concatenate(x), capacity.tokens), *pieces)


def part(tokens, first, end):
    return {name: x[first:end] for name, x in tokens.items()}


@functools.partial(jax.jit, static_argnames=("kind", "family", "backend"))
def run(kind, family, tokens, params, pools, plan, layer=None, *, backend):
    """`kind` is "prefill" or "verify". Gives the outputs, and the pools or their records."""
    recurrence = getattr(rj, f"{'ssd' if family == 'ssd' else 'delta_rule'}_{kind}")
    tokens, common = dict(tokens), {"plan": plan, "layer": layer, "backend": backend}
    mixed, conv = getattr(rj, f"conv_{kind}")(tokens.pop("raw"), WEIGHT, pools[1], **common)
    y, state = recurrence(**tokens, **params, pool=pools[0], **options(family), **common)
    return jnp.concatenate([y.reshape(len(y), -1), mixed], axis=1), (state, conv)


commit = jax.jit(rj.recoverssm_commit, static_argnames="backend")
