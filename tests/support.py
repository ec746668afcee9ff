"""Inputs and comparisons that the suites share."""

import dataclasses
import functools

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import recurrent_jax as rj

ON_GPU = jax.default_backend() == "gpu"
BACKENDS = ("reference", "xla", "pallas")
BF16, F16, F32, FP8 = map(np.dtype, (jnp.bfloat16, jnp.float16, jnp.float32, jnp.float8_e4m3fn))

# On the worst row's relative error. TF32 products would give about 3e-4, and fail float32's.
TOLERANCE = {F32: 5e-5, F16: 2e-3, BF16: 1.5e-2}


def only(mark, *cases):
    return [pytest.param(*case, marks=mark) for case in cases]


def cases(names, fast=(), spare=()):
    """Parameters of which `make test` runs the `fast` ones, and a CPU all but the `spare` ones."""
    assert {*fast, *spare} <= set(names)
    slow = [pytest.mark.slow]
    marks = dict.fromkeys(fast, ()) | dict.fromkeys(spare, (*slow, pytest.mark.spare))
    return [pytest.param(name, marks=marks.get(name, slow)) for name in names]


def normal(rng, *shape, dtype=F32):
    return rng.standard_normal(shape).astype(dtype)


def distance(got, expected):
    """The worst relative L2 error over the leading axis; small rows count as typical ones.

    Where NaN is expected anything goes, and elsewhere it is infinitely wrong. An expectation
    that is NaN throughout would judge nothing, so it fails.
    """
    got, expected = (np.asarray(x).astype(np.float64) for x in (got, expected))
    chex.assert_equal_shape([got, expected])
    judged = ~np.isnan(expected)
    assert judged.any() or not judged.size, "every expected value is NaN, so nothing is compared"
    error, size = (
        np.linalg.norm(np.where(judged, x, 0).reshape(len(x), -1), axis=1)
        for x in (got - expected, expected)
    )
    typical = np.sqrt(np.mean(size**2)) / 2 + 1e-30
    return float(np.nan_to_num(error / np.maximum(size, typical), nan=np.inf).max())


def assert_close(got, expected, dtype=F32):
    assert distance(got, expected) <= TOLERANCE[np.dtype(dtype)]


def same_bits(a, b):
    a, b = np.asarray(a), np.asarray(b)
    return a.dtype == b.dtype and a.shape == b.shape and a.tobytes() == b.tobytes()


@functools.cache
def _jit(op, names):
    return jax.jit(op, static_argnames=names)


def jitted(op, **options):
    """The op under `jit`. Tests that give it the same options and shapes share a compilation."""
    static = tuple(
        name for name, value in options.items() if not isinstance(value, np.generic | np.ndarray)
    )
    return functools.partial(_jit(op, static), **options)


def pad_rows(x, rows):
    """`x` followed by NaN."""
    return np.concatenate([x, np.full((rows - len(x), *x.shape[1:]), np.nan, x.dtype)])


def row_slices(lengths):
    ends = np.cumsum(lengths)
    return [slice(end - length, end) for length, end in zip(lengths, ends, strict=True)]


def page_table(rng, totals, page_size, pages):
    """Enough shuffled pages for each request's tokens."""
    order = rng.permutation(pages)
    return [order[rows].tolist() for rows in row_slices([-(-n // page_size) for n in totals])]


@dataclasses.dataclass(frozen=True)
class Requests:
    """A batch on a state pool, with spare rows, requests and slots."""

    lengths: tuple
    computed: tuple
    slots: tuple
    sources: tuple
    capacity: rj.Capacity
    checkpoints: tuple = ()  # (request, offset, slot)

    def plan(self):
        saved = {}
        if self.checkpoints:
            offsets, slots = np.zeros((2, len(self.lengths)), int)
            for i, offset, slot in self.checkpoints:
                offsets[i], slots[i] = offset, slot
            saved = {"checkpoint_offsets": offsets, "checkpoint_slots": slots}
        return rj.plan_batch(
            self.lengths,
            computed=self.computed,
            slots=self.slots,
            source_slots=self.sources,
            capacity=self.capacity,
            **saved,
        )


# A fresh request, an empty one, a null slot, two that fork one prefix, and lengths around a tile.
MIXED = Requests(
    lengths=(70, 0, 1, 9, 2, 64, 131),
    computed=(0, 5, 9, 3, 17, 17, 64),
    slots=(3, 1, 0, -1, 8, 4, 6),
    sources=(3, 1, 0, -1, 5, 5, 6),
    capacity=rj.Capacity(tokens=300, requests=9, slots=10),
)
DECODES = dataclasses.replace(
    MIXED,
    lengths=(1, 0, 1, 1, 1, 1, 1),
    capacity=rj.Capacity(tokens=11, requests=9, slots=10, tokens_per_request=1),
)
# Checkpoints in mid-chunk, at a request's end, and over the slot that the request resumes from.
CHECKPOINTED = dataclasses.replace(
    MIXED,
    sources=(3, 1, 0, -1, 5, 5, 7),
    capacity=dataclasses.replace(MIXED.capacity, checkpoints=True),
    checkpoints=((0, 48, 9), (5, 64, 2), (6, 96, 7)),
)


def check_pool_op(call, oracle, requests, tokens, pool, dtype):
    """Runs `call(tokens, pool, plan)` with NaN in all that it should not read.

    `oracle(one request's tokens, its state)` gives that request's output and state.
    """
    pool = pool.copy()
    entries = list(
        zip(
            row_slices(requests.lengths),
            requests.computed,
            requests.sources,
            requests.slots,
            strict=True,
        )
    )
    live = [entry for entry in entries if entry[3] >= 0 and entry[0].stop > entry[0].start]
    read = [source for _, computed, source, _ in live if computed]
    pool[np.setdiff1d(np.arange(len(pool)), read)] = np.nan
    padded = {name: pad_rows(x[:0], requests.capacity.tokens) for name, x in tokens.items()}
    for rows, *_ in live:
        for name, x in tokens.items():
            padded[name][rows] = x[rows]

    y, after = call(padded, pool, requests.plan())

    chex.assert_type([y, after], [next(iter(tokens.values())).dtype, pool.dtype])
    y, after = np.asarray(y), np.asarray(after)
    unused_rows, unused_slots = np.ones(len(y), bool), np.ones(len(pool), bool)
    for i, offset, slot in requests.checkpoints:
        rows, computed, source, _ = entries[i]
        live.append((slice(rows.start, rows.start + offset), computed, source, slot))
    for rows, computed, source, target in live:
        state = pool[source] if computed else np.zeros_like(pool[source])
        output, state = oracle({name: x[rows] for name, x in tokens.items()}, state)
        assert_close(y[rows], output, dtype)
        assert_close(after[target, : len(state)][None], state[None], dtype)
        assert same_bits(after[target, len(state) :], pool[target, len(state) :])
        unused_rows[rows] = unused_slots[target] = False
    assert not y[unused_rows].astype(F32).any()
    assert same_bits(after[unused_slots], pool[unused_slots])
