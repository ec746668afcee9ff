"""Small calls of the differentiable ops, each with a float64 twin, and of the ops that serve."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import numpy as np

import recurrent_jax as rj
from pallas_kernels.common import versions
from tests import delta, oracles, ssd
from tests.support import F32, assert_close, normal, pad_rows, row_slices
from tests.valid import VALID, ones

# More than a chunk, an empty document, one shorter than the filter, and a spare request.
LENGTHS = (70, 0, 2, 17)
PLAN = rj.plan_batch(LENGTHS, capacity=rj.Capacity(tokens=96, requests=5))
BATCH, TIME = 2, 72


class Case(NamedTuple):
    op: Callable
    tokens: dict
    params: dict
    state: np.ndarray | None
    options: dict
    oracle: Callable  # (the arrays) → the outputs.

    @property
    def arrays(self):
        return (
            self.tokens | self.params | {"initial_state": self.state}
            if self.state is not None
            else self.tokens | self.params
        )

    def on(self, backend, **more):
        """(the arrays) → a list of the outputs."""
        options = self.options | more | {"backend": backend}
        return lambda arrays: jax.tree.leaves(self.op(**arrays, **options))


def _conv(rng, *rows):
    params = {"weight": normal(rng, 8, 4), "bias": normal(rng, 8)}
    return {"x": normal(rng, *rows, 8)}, params, (3, 8), {"activation": "silu"}


def _ssd(rng, *rows):
    return *ssd.operands(rng, *rows, dim=6, state=5), (4, 6, 5), {"dt_softplus": True}


def _delta(gate, rng, *rows):
    arrays = delta.operands(rng, gate, *rows, key_dim=5, value_dim=6)
    return *arrays, (4, 6, 5), delta.GATES[gate]


def _attention(rng, *rows):
    sizes = {"q": (4, 8), "k": (2, 8), "v": (2, 6)}
    return (
        {name: normal(rng, *rows, *size) for name, size in sizes.items()},
        {},
        None,
        {"window": 11},
    )


def _attention_with_options(rng, *rows):
    tokens, _, state, options = _attention(rng, *rows)
    return tokens, {"sinks": normal(rng, 4) + 1}, state, options | {"soft_cap": 2.0}


def _attend(state, **arrays):
    out, lse = oracles.attention(**arrays)
    return out, lse.T


FAMILIES = {
    "conv": (rj.causal_conv, rj.packed_conv, oracles.conv, _conv),
    "ssd": (rj.ssd, rj.packed_ssd, oracles.ssd, _ssd),
    **{
        gate: (
            rj.delta_rule,
            rj.packed_delta_rule,
            oracles.delta_rule,
            functools.partial(_delta, gate),
        )
        for gate in delta.GATES
    },
    "attention": (rj.attention, rj.packed_attention, _attend, _attention),
}
# These have tests of their own, and do not go through every suite.
VARIANTS = {"attention with options": (*FAMILIES["attention"][:3], _attention_with_options)}


def _with_lse(op):
    """The LSE by token, with 0 for the −∞ of padding."""

    def call(**arguments):
        out, lse = op(**arguments, return_lse=True)
        return out, jax.numpy.where(lse == -np.inf, 0, lse).swapaxes(-1, -2)

    return call


def family(name, packed, seed=0):
    dense_op, packed_op, oracle, draw = (FAMILIES | VARIANTS)[name]
    rng = np.random.default_rng(seed)
    tokens, params, shape, options = draw(rng, *([sum(LENGTHS)] if packed else [BATCH, TIME]))
    pieces = row_slices((*LENGTHS, 0)) if packed else range(BATCH)
    state = shape and normal(rng, len(pieces), *shape)

    def twin(arrays):
        shared, results = {name: arrays[name] for name in params} | options, []
        for i, piece in enumerate(pieces):
            own = {name: arrays[name][piece] for name in tokens}
            initial = shape and arrays["initial_state"][i]
            empty = packed and piece.start == piece.stop
            results.append((None, initial) if empty else oracle(**own, **shared, state=initial))
        ys, seconds = (
            [x for x in column if x is not None] for column in zip(*results, strict=True)
        )
        join = (lambda xs: np.nan_to_num(pad_rows(np.concatenate(xs), 96))) if packed else np.stack
        return [join(ys), (np.stack if shape else join)(seconds)]

    op = functools.partial(packed_op, plan=PLAN) if packed else dense_op
    if packed:
        tokens = {name: pad_rows(x, 96) for name, x in tokens.items()}
    return Case(op if shape else _with_lse(op), tokens, params, state, options, twin)


def _norm(before, seed=0):
    rng = np.random.default_rng(seed)

    def twin(arrays):
        x, gate = (arrays[name].reshape(-1, 2, 4) for name in ("x", "gate"))
        gate = gate * oracles.sigmoid(gate)
        u = x if before else x * gate
        u = u / np.sqrt((u**2).mean(-1, keepdims=True) + 1e-5) * (gate if before else 1)
        return [u.reshape(arrays["x"].shape) * arrays["weight"]]

    tokens = {name: normal(rng, BATCH, 5, 8) for name in ("x", "gate")}
    options = {"group_size": 4, "norm_before_gate": before}
    return Case(rj.gated_rms_norm, tokens, {"weight": normal(rng, 8)}, None, options, twin)


def _state_passing(seed=0):
    rng, owners = np.random.default_rng(seed), [0, 0, 0, 1, 1]

    def twin(arrays):
        states = []
        for c, owner in enumerate(owners):
            state = states[-1] if c and owners[c - 1] == owner else arrays["initial_state"][owner]
            states.append(np.exp(arrays["dA_cumsum"][:, c, -1:]) * state + arrays["states"][c])
        return [np.stack(states)]

    params = {
        "states": normal(rng, 5, 4, 6),
        "dA_cumsum": -np.abs(normal(rng, 4, 5, 3)),
        "initial_state": normal(rng, 2, 4, 6),
    }
    return Case(rj.ssd_state_passing, {}, params, None, {"seq_idx": owners}, twin)


DENSE = {
    **{name: functools.partial(family, name, False) for name in FAMILIES},
    "norm": functools.partial(_norm, False),
    "norm, then gate": functools.partial(_norm, True),
    "state passing": _state_passing,
}
PACKED = {f"packed {name}": functools.partial(family, name, True) for name in FAMILIES}
CASES = DENSE | PACKED


def loss_of(run):
    """A fixed random weighting of every output."""

    def loss(*arguments):
        rng = np.random.default_rng(7)
        return sum((y * normal(rng, *y.shape)).sum() for y in run(*arguments))

    return loss


def assert_trees_close(got, expected, dtype=F32):
    assert jax.tree.structure(got) == jax.tree.structure(expected)
    for a, b in zip(*map(jax.tree.leaves, (got, expected)), strict=True):
        assert np.isfinite(b).all()
        assert_close(np.asarray(a)[None], np.asarray(b)[None], dtype)


def directions(arrays):
    rng = np.random.default_rng(1)
    return {name: normal(rng, *x.shape) for name, x in arrays.items()}


def assert_matches_finite_differences(got, case):
    """Each array's gradient along a random direction, against the float64 formula."""
    exact, step = {n: x.astype(np.float64) for n, x in case.arrays.items()}, 1e-6
    for key, direction in directions(exact).items():
        above, below = (
            loss_of(case.oracle)(exact | {key: exact[key] + h * direction.astype(np.float64)})
            for h in (step, -step)
        )
        terms = np.asarray(got[key], np.float64) * direction
        assert np.linalg.norm(terms) > 0, key
        assert abs(terms.sum() - (above - below) / (2 * step)) <= 5e-5 * np.linalg.norm(terms), key


def _other_ops():
    sizes = {"tokens": 6, "requests": 2, "slots": 3}
    decode = rj.plan_batch(
        [1, 1], computed=[1, 1], slots=[2, 0], capacity=rj.Capacity(**sizes, tokens_per_request=1)
    )
    capacity = rj.Capacity(**sizes, speculative_tokens=3)
    drafts = rj.plan_batch(
        [3, 2], computed=[1, 1], slots=[2, 0], speculative=True, capacity=capacity
    )
    calls = {}
    for name in ("conv", "ssd", "delta_rule"):
        for kind, plan in (("decode", decode), ("verify", drafts)):
            calls[getattr(rj, f"{name}_{kind}")] = VALID[getattr(rj, f"{name}_prefill")] | {
                "plan": plan
            }
    records = jax.eval_shape(rj.ssd_verify, **calls[rj.ssd_verify])[1]
    pools = {"pool": ones(3, 4, 2, 5), "conv_pool": ones(3, 3, 8)}
    calls[rj.recoverssm_commit] = pools | {
        "records": jax.tree.map(lambda x: ones(*x.shape), records),
        "conv_window": ones(2, 6, 8),
        "plan": drafts,
        "accepted": [2, 1],
    }
    calls[rj.export_checkpoints] = pools | {
        "raw_qkv": ones(20, 8),
        "checkpoint": ones(1, 4, 2, 5),
        "cu_seqlens": [0, 20],
        "checkpoint_offsets": [16],
        "checkpoint_slots": [1],
    }
    return calls


EVERY_OP = {op.__name__: (op, arguments) for op, arguments in (VALID | _other_ops()).items()}


def random_arguments(name, seed=0):
    """An op's arrays and plans, with random values; and its other arguments."""
    rng, arguments = np.random.default_rng(seed), EVERY_OP[name][1]

    def draw(x):
        return normal(rng, *x.shape) / 2 if x.dtype == F32 else x

    arrays = {n: np.array(x, np.int32) if isinstance(x, list) else x for n, x in arguments.items()}
    options = {n: x for n, x in arrays.items() if isinstance(x, int | float)}
    return {n: jax.tree.map(draw, x) for n, x in arrays.items() if n not in options}, options


def launches(fn, *arrays):
    """How many kernels `fn` holds, and how many loops lie around them."""
    equations = list(versions.equations(jax.make_jaxpr(fn)(*arrays)))

    def kernels(equations):
        return [x for x in equations if x.primitive.name in ("pallas_call", "triton_call")]

    loops = (x for x in equations if x.primitive.name == "scan")
    return len(kernels(equations)), sum(
        bool(kernels(versions.equations(x.params["jaxpr"]))) for x in loops
    )
