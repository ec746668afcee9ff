"""`sparse_mla_indices`. Operands are small integers, so scores are exact and often tie."""

import dataclasses

import jax
import numpy as np
import pytest

import recurrent_jax as rj
from benchmarks import offline
from pallas_kernels.common import versions
from tests.paging import DECODES, DRAFTS, HOLES, MIXED, Paged
from tests.support import BF16, F16, F32, FP8, jitted, normal, row_slices
from tests.valid import PLAN, VALID

slow = pytest.mark.slow


def operands(batch, heads=3, dim=24, dtype=BF16, stored=None, spread=3):
    rng, tokens = np.random.default_rng(0), sum(batch.lengths)

    def draw(*shape, dtype):
        return rng.integers(-spread, spread + 1, shape).astype(dtype)

    keys = [draw(n, dim, dtype=stored or dtype) for n in batch.totals]
    return draw(tokens, heads, dim, dtype=dtype), draw(tokens, heads, dtype=dtype), keys


def each_tokens_scores(batch, q, weights, keys):
    """Yields each packed row, the positions that it sees, and their scores in float64."""
    for request, rows in enumerate(row_slices(batch.lengths)):
        present, own = batch.slots(request) >= 0, keys[request].astype(np.float64)
        for position, row in enumerate(range(rows.start, rows.stop), batch.computed[request]):
            (seen,) = np.nonzero(present[: position + 1])
            products = own[seen] @ q[row].astype(np.float64).T
            yield row, seen, np.maximum(products, 0) @ weights[row].astype(np.float64)


def expected(batch, q, weights, keys, top_k):
    out = np.full((batch.capacity.tokens, top_k), -1, np.int32)
    for row, seen, scores in each_tokens_scores(batch, q, weights, keys):
        best = np.argsort(-np.where(np.isnan(scores), np.inf, scores), kind="stable")[:top_k]
        out[row, : len(best)] = np.sort(seen[best])
    return out


def choose(backend, batch, q, weights, keys, top_k):
    op = jitted(rj.sparse_mla_indices, top_k=top_k, backend=backend)
    out = op(batch.padded(q), batch.padded(weights), batch.cache(keys, padding=8), batch.plan())
    assert out.dtype == np.int32
    return np.asarray(out)


def check(backend, batch, *arrays, top_k):
    got = choose(backend, batch, *arrays, top_k)
    np.testing.assert_array_equal(got, expected(batch, *arrays, top_k))


@pytest.mark.covering("batch", backend=["xla", "pallas"])
@pytest.mark.parametrize(
    ("batch", "sizes", "top_k"),
    [
        (HOLES, {}, 40),
        pytest.param(DECODES, {"heads": 80, "dtype": F32}, 300, marks=slow),
        pytest.param(DRAFTS, {"heads": 40, "dtype": F16, "stored": FP8}, 1, marks=slow),
        # Pieces that pass a worker's buffer, and a tile that is cut among many workers.
        pytest.param(Paged((1, 3), (21000, 2500), 128, ((0, 9),)), {}, 200, marks=slow),
    ],
)
def test_it_chooses_the_best_keys_and_the_earliest_of_equals(backend, batch, sizes, top_k):
    check(backend, batch, *operands(batch, **sizes), top_k=top_k)


def test_equal_infinite_and_nan_scores(backend):
    q, weights, keys = operands(HOLES)
    weights[0], weights[70], q[71], weights[72] = 0, -0.0, np.nan, -np.inf
    keys[1][45] = keys[5][3] = np.nan
    with np.errstate(invalid="ignore"):
        check(backend, HOLES, q, weights, keys, top_k=40)


def test_scores_of_any_size_are_ranked_to_float32s_accuracy(backend):
    rng, tokens = np.random.default_rng(0), sum(HOLES.lengths)
    q, keys = normal(rng, tokens, 3, 24, dtype=BF16), operands(HOLES)[2]
    weights = (normal(rng, tokens, 3) * 10.0 ** rng.integers(-30, 30, (tokens, 1))).astype(BF16)
    out = choose(backend, HOLES, q, weights, keys, 40)
    for row, seen, scores in each_tokens_scores(HOLES, q, weights, keys):
        chosen = np.isin(seen, out[row])
        assert chosen.sum() == (out[row] >= 0).sum() == min(40, len(seen))
        worst, missed = scores[chosen].min(initial=np.inf), scores[~chosen].max(initial=-np.inf)
        assert missed <= worst + 1e-6 * np.abs(scores).max(initial=0)


def test_an_empty_batch_chooses_nothing(backend):
    q, weights, keys = operands(HOLES)
    plan = rj.plan_batch([], page_table=[], capacity=HOLES.capacity)
    op = jitted(rj.sparse_mla_indices, top_k=40, backend=backend)
    out = op(HOLES.padded(q), HOLES.padded(weights), HOLES.cache(keys, padding=8), plan)
    assert (out == -1).all()


@slow
def test_a_stack_of_caches_and_a_request_that_overflows(backend):
    batch = Paged((1, 1), (30, 47), longest=1)
    q, weights, keys = operands(later := dataclasses.replace(batch, computed=(31, 47)))
    stack = np.full((2, batch.capacity.pages, 19, 24), np.nan, BF16)
    stack[1, :, :16] = later.cache(keys)
    op = jitted(rj.sparse_mla_indices, top_k=8, page_stride=19, backend=backend)
    arrays = batch.padded(q), batch.padded(weights), stack, batch.plan().advance()
    wanted = expected(later, q, weights, keys, 8)
    wanted[1] = -1  # Its 49th token has no page.
    np.testing.assert_array_equal(op(*arrays, layer=1), wanted)
    assert (op(*arrays, layer=2) == -1).all()


@pytest.mark.parametrize("backend", ["xla", "pallas"])
def test_no_array_grows_with_the_page_table(backend):
    """So no step's cost can, since every loop's length comes from the requests."""

    def shapes(width):
        capacity = dataclasses.replace(MIXED.capacity, pages_per_request=width)
        plan = rj.plan_batch([], page_table=[], capacity=capacity)
        q, weights, keys = operands(MIXED)
        op = jitted(rj.sparse_mla_indices, top_k=40, backend=backend)
        jaxpr = jax.make_jaxpr(op)(MIXED.padded(q), MIXED.padded(weights), MIXED.cache(keys), plan)
        results = (x.aval.shape for eqn in versions.equations(jaxpr) for x in eqn.outvars)
        return [shape for shape in results if shape != jax.tree.leaves(plan)[0].shape]

    assert shapes(11) == shapes(11 * 64)


def test_a_ring_of_pages_is_refused():
    capacity = dataclasses.replace(PLAN.capacity, window=4)
    plan = rj.plan_batch([], slots=[], page_table=[], capacity=capacity)
    with pytest.raises(ValueError, match="window must not be set"):
        rj.sparse_mla_indices(**VALID[rj.sparse_mla_indices] | {"plan": plan})


@pytest.mark.triton
@pytest.mark.parametrize(("heads", "dtype"), [(32, F32), (64, BF16)])
def test_wide_float32_keys_are_left_to_xla_on_a_small_gpu(heads, dtype):
    q, weights, keys = operands(MIXED, heads, dim=256, dtype=dtype, stored=F32)
    arrays = MIXED.padded(q), MIXED.padded(weights), MIXED.cache(keys), MIXED.plan()
    with offline.tracing_for(offline.L4), pytest.raises(NotImplementedError, match="no tile"):
        rj.backends_of(rj.sparse_mla_indices, *arrays, top_k=8, backend="pallas")
    with offline.tracing_for(offline.A100):
        assert rj.backends_of(rj.sparse_mla_indices, *arrays, top_k=8)[0][1] == "pallas"


@pytest.mark.gpu
@pytest.mark.parametrize(
    "batch",
    [
        Paged((300, 1, 0, 2, 1, 130), (1900, 70000, 5, 8191, 0, 20000), 64, ((1, 7), (5, 0))),
        Paged((1,) * 40, tuple(range(0, 40000, 1000)), 16, longest=1),
        Paged((2,), (131070,), 128, longest=2),
    ],
)
def test_deepseeks_shapes(batch):
    arrays = operands(batch, heads=64, dim=128, spread=2)
    wanted = expected(batch, *arrays, 2048)
    for _ in range(3):
        np.testing.assert_array_equal(choose("pallas", batch, *arrays, 2048), wanted)
