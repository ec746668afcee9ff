import jax
import jax.numpy as jnp
import numpy as np
import pytest

import recurrent_jax as rj
from tests import oracles
from tests.inkling import BACKENDS, Layer, packed
from tests.support import BF16, F16, F32, assert_close, jitted, pad_rows, same_bits

slow = pytest.mark.slow
LAYER = Layer()
X = LAYER.inputs()
FRESH = [0, 0, 0]


def assert_caches(got, expected, dtype):
    """The conv cache is a copy. The others hold NaN exactly where nothing was written."""
    assert same_bits(got[0], expected[0])
    for cache, wanted in zip(got[1:], expected[1:], strict=True):
        assert (np.isnan(np.asarray(cache)) == np.isnan(wanted)).all()
        assert_close(*(np.reshape(x, (-1, x.shape[-1])) for x in (cache, wanted)), dtype)


@pytest.mark.covering("layer", "backend")
@BACKENDS
@pytest.mark.parametrize(
    "layer",
    [
        LAYER,
        pytest.param(Layer(2, 1, 128, 16, 300, 4, 8, 5, (0, 128), F16), marks=slow),
        pytest.param(Layer(3, 3, 7, 20, 1, 11, 3, 1, (0, 7), F32), marks=slow),
        pytest.param(Layer(1, 1, 1, 1, 2, 1, 1, 64, (1, 0), F32), marks=slow),
    ],
)
@pytest.mark.parametrize(("lengths", "tokens"), [([1, 9, 2], 15), ([70, 0, 65], 220)])
def test_both_paths_match_the_formula(backend, layer, lengths, tokens):
    x, computed = layer.inputs(), [30, 0, 1]
    tau = np.random.default_rng(0).uniform(1, 1.3, x.shape[:2]).astype(F32)
    before = layer.expected(x, computed)[2]
    scaling = pad_rows(packed(tau, computed, lengths), tokens)

    *outputs, caches = layer.step(
        backend, x, before, computed, lengths, tokens, log_scaling=scaling
    )

    *expected, after = layer.expected(x, np.add(computed, lengths), tau)
    assert_caches(caches, after, layer.dtype)
    for got, wanted in zip(outputs, expected, strict=True):
        assert got.dtype == layer.dtype
        assert_close(got[: sum(lengths)], packed(wanted, computed, lengths), layer.dtype)
        assert not np.asarray(got[sum(lengths) :]).any()


@BACKENDS
def test_log_scaling_rounds_twice(backend):
    tau = np.full(15, 1.07, F32)
    plain = LAYER.step(backend, X, LAYER.caches(), FRESH, [5, 5, 5], 15)
    scaled = LAYER.step(backend, X, LAYER.caches(), FRESH, [5, 5, 5], 15, log_scaling=tau)
    for once, twice in zip(plain[:2], scaled[:2], strict=True):
        assert same_bits((np.asarray(once).astype(F32) * tau[0]).astype(BF16), twice)


@BACKENDS
@slow
def test_the_paths_agree_on_either_side_of_their_threshold(backend):
    few, many = (LAYER.step(backend, X, LAYER.caches(), FRESH, [60, 7, 60], n) for n in (127, 128))
    assert_caches(few[2], jax.device_get(many[2]), BF16)
    for a, b in zip(few[:2], many[:2], strict=True):
        assert_close(a, b[:127], BF16)


@BACKENDS
def test_a_prefill_split_anywhere_leaves_the_same_caches(backend):
    def feed(*steps):
        caches, done = LAYER.caches(), 0
        for n in steps:
            caches, done = LAYER.step(backend, X, caches, [done, 0, 0], [n, 0, 0], 15)[2], done + n
        return caches

    whole = feed(12)
    for steps in [(n, 12 - n) for n in range(1, 12)] + [(1,) * 12]:
        assert all(map(same_bits, feed(*steps), whole))


@BACKENDS
def test_rejected_drafts_need_no_rollback(backend):
    drafts = X.copy()
    drafts[:, 7:] = np.nan
    caches = LAYER.step(backend, drafts, LAYER.caches(), FRESH, [11, 0, 0], 15)[2]
    caches = LAYER.step(backend, X, caches, [7, 0, 0], [4, 0, 0], 15)[2]
    straight = LAYER.step(backend, X, LAYER.caches(), FRESH, [11, 0, 0], 15)[2]
    assert all(map(same_bits, caches, straight))


@BACKENDS
def test_packed_neighbours_and_old_occupants_do_not_leak(backend):
    x = X.copy()
    x[0] = np.nan
    q, rel, caches = LAYER.step(backend, x, LAYER.caches(), FRESH, [3, 2, 0], 15)
    *expected, after = LAYER.expected(X, [0, 2, 0])
    for got, wanted in zip((q, rel), expected, strict=True):
        assert_close(got[3:5], wanted[1, :2], BF16)
    assert_caches([after[0], *caches[1:]], after, BF16)


@BACKENDS
@pytest.mark.parametrize(
    ("conv_slot", "slot", "value"),
    [(3, 2, 4321 + 4), (-1, 2, 4), (3, -1, None), (-1, -1, None)],
    ids=["both", "no conv slot", "no attention slot", "padding"],
)
def test_negative_slots(backend, conv_slot, slot, value):
    """One token, with Q = 2, K = −4, V = 4 and R = 5, after the inputs 1, 2 and 3."""
    weight, gain = np.array([[1, 10, 100, 1000]], F32), np.array([3], F32)
    conv = np.zeros((2, 1, 4, 2), F32)
    conv[0, 0, :3] = [[1], [2], [3]]
    keys = values = np.zeros((1, 4, 1, 1), F32)
    metadata = rj.TokenMetadata(*np.array([[3], [0], [0], [conv_slot], [slot]]), np.array([[0]]))
    x, rel_proj = np.array([[2, -4, 4, 5]], F32), np.array([[1, 2]], F32)
    op = jitted(rj.qkvr_prep, heads=1, eps=1e-12, backend=backend)

    q, rel, *after = op(x, weight, weight, gain, gain, rel_proj, conv, keys, values, metadata)

    assert (q.item(), rel.tolist()) == (pytest.approx(3), [[[5, 10]]])
    if conv_slot == 3:
        conv[0, 0, 3] = -4, 4
    assert same_bits(after[0], conv)
    assert after[1].ravel().tolist() == pytest.approx([0, 0, -3 if value else 0, 0])
    assert after[2].ravel().tolist() == [0, 0, value or 0, 0]


@BACKENDS
def test_vllms_arrays_stand_for_a_plan_in_a_stack(backend):
    computed, lengths = [30, 0, 1], [1, 9, 2]
    before = LAYER.expected(X, computed)[2]
    expected = jax.tree.leaves(LAYER.step(backend, X, before, computed, lengths, 15))
    metadata = jax.tree.map(np.int64, LAYER.plan(lengths, computed, 15).token_metadata)
    stacks = [np.stack(pair) for pair in zip(LAYER.caches(), before, strict=True)]
    op, rows = LAYER.op(backend, layer=np.int32(1)), pad_rows(packed(X, computed, lengths), 15)

    q, rel, *after = op(rows, *LAYER.weights, *stacks, metadata)

    assert np.isnan(q[12:]).all()  # These arrays do not say where the padding begins.
    q, rel = (x.at[12:].set(0) for x in (q, rel))
    assert all(map(same_bits, (q, rel, *(stack[1] for stack in after)), expected))
    assert all(map(same_bits, (stack[0] for stack in after), LAYER.caches()))


@BACKENDS
def test_zero_tokens_write_nothing(backend):
    caches, none = LAYER.expected(X, [5, 5, 5])[2], np.zeros(0, int)
    assert all(map(same_bits, LAYER.step(backend, X, caches, [5] * 3, FRESH, 15)[2], caches))
    metadata = rj.TokenMetadata(*[none] * 5, np.zeros((0, 4), int))
    op = LAYER.op(backend, log_scaling=np.zeros(0, F32))
    q, rel, *after = op(X[0, :0], *LAYER.weights, *caches, metadata)
    assert (q.shape, rel.shape) == ((0, 4, 24), (0, 4, 19))
    assert all(map(same_bits, after, caches))


@pytest.mark.covering
@slow
@BACKENDS
@pytest.mark.parametrize("logits", [True, False])
def test_a_whole_layer_decodes_in_a_scan(backend, logits):
    tau, steps, computed = np.full(3, 1.2, F32), 6, [30, 0, 13]
    prepare = LAYER.op(backend, logits=logits, log_scaling=tau)
    options = {"window": 25, "scale": 0.5}
    options["backend"] = "xla" if backend == "xla" else "pallas"

    def step(carry, x):
        caches, plan = carry
        q, rel, *caches = prepare(x, *LAYER.weights, *caches, plan)
        return (caches, plan.advance()), rj.relative_attention(q, rel, *caches[1:], plan, **options)

    x = np.stack([packed(X, np.add(computed, i), [1] * 3) for i in range(steps)])
    start = LAYER.expected(X, computed)[2], LAYER.plan([1] * 3, computed, 3)
    _, out = jax.lax.scan(step, start, x)

    for request, first in enumerate(computed):
        own, scaling = X[request, : first + steps], np.full(first + steps, 1.2)
        q, rel, _, k, v = oracles.qkvr(own, *LAYER.weights, heads=4, tau=scaling)
        expected, _ = oracles.attention(q[first:], k, v, rel=rel[first:], window=25, scale=0.5)
        assert_close(out[:, request], expected, BF16)


def test_log_scaling_factors():
    positions = jnp.array([0, 127_999, 255_999, 1_048_575])
    tau = rj.log_scaling_factors(positions, alpha=0.1, floor=128_000)
    assert tau.dtype == F32
    assert tau.tolist() == pytest.approx([1, 1, 1.069315, 1.210316], abs=1e-6)
