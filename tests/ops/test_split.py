"""Long requests that are cut into pieces. Gates decay slowly here, so that every effect counts."""

import contextlib
import dataclasses
import functools
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import recurrent_jax as rj
from benchmarks import accuracy, offline
from pallas_kernels.recurrence.split import pieces
from recurrent_jax.plans.plan import batch_of
from tests import delta, ssd
from tests.support import BF16, F32, ON_GPU, TOLERANCE, Requests, distance, normal, only, pad_rows

slow, gpu, mosaic = pytest.mark.slow, pytest.mark.gpu, pytest.mark.mosaic


def table_of(lengths, lanes, tokens=None, tails=False, **planned):
    size = len(lengths)
    capacity = rj.Capacity(
        tokens=tokens or 2**17, requests=max(size, 80), slots=2 * size, checkpoints=True
    )
    plan = rj.plan_batch(lengths, **{"slots": range(size)} | planned, capacity=capacity)
    values = jax.ShapeDtypeStruct((capacity.tokens, 1, 128), BF16)
    return entries(_cut(values, lanes, tails)(batch_of(plan)))


@functools.cache
def _cut(values, lanes, tails):
    options = {"lanes": lanes, "effort": 0.7, "effect_floats": 2**15, "tails": tails}
    return jax.jit(lambda x: pieces.cut(x, values, **options))


def entries(found):
    """Each piece's request, start and end."""
    table = np.asarray(found.table)
    *columns, order = table[2:].reshape(4, -1)[:, : table[0]]
    assert order.tolist() == np.argsort(columns[1] - columns[2], stable=True).tolist()
    return [tuple(x) for x in np.transpose(columns).tolist()]


def test_a_long_request_fills_the_lanes_in_any_capacity():
    assert table_of([16384], 4.1) == [(0, i * 4096, (i + 1) * 4096) for i in range(4)]
    assert len(table_of([1] * 70 + [100_000], 16.5)) == 16
    assert [request for request, *_ in table_of([8192] * 3, 16.5)] == [0] * 5 + [1] * 5 + [2] * 5


def test_the_last_pieces_lane_takes_the_tails_of_the_others():
    lengths = [end - start for _, start, end in table_of([16384], 4.1, tails=True)]
    assert lengths == [3200, 896] * 3 + [4096]
    assert table_of([16384, 3000], 4.1, tails=True) == table_of([16384, 3000], 4.1)


@pytest.mark.parametrize(
    "lengths", [[2048] * 8, [500], [4096] * 3, [1] * 50, [0], [3000] + [200] * 60]
)
def test_nothing_is_cut_where_that_would_take_longer(lengths):
    assert table_of(lengths, 4.1) == []


def test_a_null_request_is_not_cut():
    assert {request for request, *_ in table_of([90_000, 9000], 4.1, slots=[-1, 0])} == {1}


@pytest.mark.parametrize(("lanes", "tails", "most"), [(16.5, False, 16), (6.2, True, 11)])
def test_pieces_tile_their_requests_and_line_up_with_checkpoints(lanes, tails, most):
    rng, cut = np.random.default_rng(0), 0
    for _ in range(40):
        lengths = (2 ** rng.uniform(0, 14, rng.integers(1, 7))).astype(int)
        offsets = rng.integers(lengths + 1) // 16 * 16
        saved = {
            "checkpoint_offsets": offsets,
            "checkpoint_slots": len(lengths) + np.arange(len(lengths)),
        }
        table, ends = table_of(lengths, lanes, tails=tails, **saved), np.cumsum(lengths)
        assert len(table) <= most
        for request in {request for request, *_ in table}:
            starts, stops = np.array([rows for own, *rows in table if own == request]).T
            first = ends[request] - lengths[request]
            assert [*starts, ends[request]] == [first, *stops]
            assert (starts < stops).all()
            assert not ((starts[1:] - first - offsets[request]) % 64).any()
            cut += 1
    assert cut > 20


@contextlib.contextmanager
def counting_pieces(**settings):
    """Yields a list that gets the count of pieces in each cut. It can change the planner too."""
    counts, launch = [], pieces.launch

    def spy(*arguments, **options):
        results = launch(*arguments, **options)
        jax.debug.callback(lambda table: counts.append(int(table[0])), results["table"])
        return results

    jax.clear_caches()
    with mock.patch.multiple(pieces, launch=spy, **settings):
        yield counts
        jax.effects_barrier()
    jax.clear_caches()


def short_pieces(shortest=64):
    """The interpreter is slow, so this cuts whatever it can, down to a stage."""
    return counting_pieces(_SHORTEST=shortest, _SPLIT_COST=-10_000, REQUEST_COST=0, _JOIN_COST=0)


def operands(rng, gate, *rows, heads=1, dims=(64, 64), dtype=BF16):
    if gate == "ssd":
        sizes = {"heads": heads, "groups": 1, "dim": dims[1], "state": dims[0]}
        tokens, params = ssd.operands(rng, *rows, **sizes, dtype=dtype)
        return tokens, params | {"A": params["A"] / 300}, {"dt_softplus": True}
    sizes = {"key_heads": heads, "heads": heads, "key_dim": dims[0], "value_dim": dims[1]}
    tokens, params = delta.operands(rng, gate, *rows, **sizes, dtype=dtype)
    tokens["beta"] = (tokens["beta"] - 2).astype(dtype)
    bias = rng.uniform(-9, -6, params["dt_bias"].shape).astype(F32)
    return tokens, {"A_log": params["A_log"] / 4, "dt_bias": bias}, delta.GATES[gate]


def hopper(*cases):
    return [pytest.param("mosaic", *case, marks=[mosaic, gpu]) for case in cases]


@pytest.mark.parametrize(
    ("backend", "gate", "heads", "dims", "dtype", "checkpoint"),
    [
        ("pallas", "gdn", 1, (16, 32), BF16, 144),
        *only(
            slow,
            ("pallas", "kda", 2, (24, 20), F32, 64),
            ("pallas", "bounded", 1, (136, 48), BF16, 224),
            ("pallas", "ssd", 1, (136, 20), BF16, 80),
        ),
        pytest.param("mosaic", "kda", 1, (64, 64), BF16, 144, marks=[mosaic, slow]),
        *hopper(
            ("ssd", 4, (128, 64), BF16, 144),
            ("ssd", 3, (256, 128), BF16, 64),
            ("gdn", 2, (128, 128), BF16, 128),
            ("gdn", 3, (64, 192), BF16, 16),
            ("bounded", 2, (128, 256), BF16, 224),
            ("bounded", 1, (64, 128), BF16, 144),
            ("kda", 2, (128, 128), BF16, 48),
            ("kda", 2, (128, 64), BF16, 192),
        ),
    ],
)
def test_a_cut_request_among_others(backend, gate, heads, dims, dtype, checkpoint):
    """It resumes from its own slot, and has a checkpoint. Its neighbours are whole, or null."""
    rng, lengths = np.random.default_rng(0), (3, 290, 0, 2)
    rows = 8192 if ON_GPU else 4 * (dims[0] + dims[1]) * dims[0] * 2 // dims[1] + 320
    capacity = rj.Capacity(tokens=rows, requests=4, slots=5, checkpoints=True)
    slots = (2, 4, 3, -1)
    requests = Requests(lengths, (0, 7, 1, 1), slots, slots, capacity, ((1, checkpoint, 0),))
    tokens, params, options = operands(rng, gate, sum(lengths), heads=heads, dims=dims, dtype=dtype)
    pool = normal(rng, 5, heads, *dims[::-1])
    family, op = (ssd, rj.ssd_prefill) if gate == "ssd" else (delta, rj.delta_rule_prefill)
    with short_pieces() as counts:
        family.check(op, backend, requests, tokens, params, pool, **options)
    assert min(counts) >= 3


@mosaic
@pytest.mark.parametrize(
    ("gate", "heads", "dim"), [*only(slow, ("gdn", 1, 64)), *only(gpu, ("kda", 16, 128))]
)
def test_pieces_with_tails(gate, heads, dim):
    rng, capacity = np.random.default_rng(0), rj.Capacity(tokens=5 * 4 * dim + 64, requests=1)
    capacity = dataclasses.replace(capacity, slots=2, checkpoints=True)
    requests = Requests((300,), (7,), (1,), (1,), capacity, ((0, 208, 0),))
    tokens, params, options = operands(rng, gate, 300, heads=heads, dims=(dim, dim))
    pool = normal(rng, 2, heads, dim, dim)
    with short_pieces(128) as counts:
        delta.check(rj.delta_rule_prefill, "mosaic", requests, tokens, params, pool, **options)
    assert counts == [5]


@pytest.mark.transforms
@pytest.mark.parametrize(
    ("backend", "gate", "heads", "dims", "dtype"),
    [
        *only(
            slow,
            ("pallas", "gdn", 1, (16, 32), BF16),
            ("pallas", "kda", 2, (24, 20), F32),
            ("pallas", "ssd", 1, (24, 20), F32),
        ),
        *hopper(
            ("gdn", 2, (128, 128), BF16),
            ("bounded", 1, (128, 128), BF16),
            ("kda", 3, (128, 128), BF16),
            ("ssd", 4, (128, 64), BF16),
        ),
    ],
)
def test_gradients_through_cut_documents(backend, gate, heads, dims, dtype):
    rng, lengths = np.random.default_rng(0), (3, 290, 0, 2)
    rows = 8192 if ON_GPU else 4 * (dims[0] + dims[1]) * dims[0] * 2 // dims[1] + 320
    plan = rj.plan_batch(lengths, capacity=rj.Capacity(tokens=rows, requests=5))
    tokens, params, options = operands(rng, gate, sum(lengths), heads=heads, dims=dims, dtype=dtype)
    state, d_state = normal(rng, 2, 5, heads, *dims[::-1])
    arrays = {name: pad_rows(x, rows) for name, x in tokens.items()} | params
    arrays["initial_state"] = state
    cotangents = pad_rows(normal(rng, sum(lengths), heads, dims[1], dtype=dtype), rows), d_state
    op = functools.partial(rj.packed_ssd if gate == "ssd" else rj.packed_delta_rule, **options)

    def pull(arrays, cotangents, backend):
        return jax.vjp(lambda x: op(**x, plan=plan, backend=backend), arrays)[1](cotangents)[0]

    pull = jax.jit(pull, static_argnums=2)
    with short_pieces() as counts:
        got = pull(arrays, cotangents, backend)
    assert min(counts) >= 3
    wide = jax.tree.map(lambda x: np.nan_to_num(x.astype(F32)), (arrays, cotangents))
    expected = pull(*wide, "xla")
    errors = {name: distance(got[name][None], expected[name][None]) for name in arrays}
    assert max(errors.values()) <= TOLERANCE[dtype], errors


@gpu
@pytest.mark.parametrize(
    ("gate", "kind"),
    [
        ("ssd", "no decay"),
        *((gate, "no decay") for gate in delta.GATES),
        ("gdn", "near-equal keys"),
        ("kda", "near-equal keys"),
        ("gdn", "negative eigenvalues"),
    ],
)
def test_128k_tokens_agree_whether_they_are_cut_or_not(gate, kind):
    """So does a prefill that resumes from a checkpoint inside a piece."""
    rng, length, pause = np.random.default_rng(0), 2**17, 2**16 + 1040
    tokens, params, options = operands(rng, gate, length, heads=2, dims=(128, 128))
    if gate == "ssd":
        params["A"] = np.zeros_like(params["A"])
    else:
        params["dt_bias"] = np.full_like(params["dt_bias"], -200)
        options = options | {"negative_eigenvalues": kind == "negative eigenvalues"}
    if kind != "no decay":
        tokens["k"] = (tokens["k"][:1] + 0.1 * tokens["k"]).astype(BF16)
        tokens["beta"] = (tokens["beta"] + 5).astype(BF16)
    capacity = rj.Capacity(tokens=length, requests=1, slots=2, checkpoints=True)
    saving = {"checkpoint_offsets": [pause], "checkpoint_slots": [1]}
    plan = rj.plan_batch([length], computed=[1], slots=[0], **saving, capacity=capacity)
    resumed = rj.plan_batch([length - pause], computed=[1], slots=[1], capacity=capacity)
    tokens, pool = jax.device_put((tokens, normal(rng, 2, 2, 128, 128)))
    op = rj.ssd_prefill if gate == "ssd" else rj.delta_rule_prefill
    run = jax.jit(lambda x, pool, plan: op(**x, **params, pool=pool, plan=plan, **options))

    with counting_pieces() as counts:
        y, after = run(tokens, pool, plan)
        rest, again = run({n: jnp.roll(x, -pause, 0) for n, x in tokens.items()}, after, resumed)
    with counting_pieces(_MOST_PIECES=0):
        whole = run(tokens, pool, plan)
    assert min(counts) >= 8
    assert accuracy.distance((y, after), whole) <= TOLERANCE[BF16]
    continued = rest[: length - pause], again[1:]
    assert accuracy.distance(continued, (y[pause:], after[:1])) <= TOLERANCE[BF16]


@mosaic
@pytest.mark.parametrize(("tokens", "consumers"), [(1024, 1), (8192, 1), (16384, 2)])
def test_a_light_capacity_takes_one_consumer(tokens, consumers):
    """Its slowest batch is one request, however many it has room for."""
    from pallas_kernels.recurrence.hopper import pipeline

    batch = batch_of(rj.plan_batch([], capacity=rj.Capacity(tokens=tokens, requests=64)))
    with offline.tracing_for(offline.H100):
        assert pipeline.count_consumers(np.empty((tokens, 4, 128), BF16), batch, 128) == consumers
