import dataclasses

import chex
import jax
import numpy as np
import pytest

import recurrent_jax as rj
from benchmarks.builders.mla import DEEPSEEK, DOTS3
from pallas_kernels.attention.inputs import Mask
from pallas_kernels.mla.absorbed import MLAInputs
from recurrent_jax.ops.mla.crossover import rows_to_expand
from recurrent_jax.plans.mla_chunks import prefill_options
from recurrent_jax.plans.plan import batch_of
from tests.mla import Model, check, check_latent_attention
from tests.paging import DECODES, DRAFTS, HOLES, MIXED, Paged
from tests.support import BF16, F16, F32, FP8, jitted, normal, row_slices, same_bits

slow = pytest.mark.slow


@pytest.mark.covering("model", backend=["xla", "pallas"])
@pytest.mark.covering("chunks", "backend")
@pytest.mark.parametrize(
    ("model", "window"),
    [
        (Model(padding=8), 40),
        pytest.param(Model(dtype=F32), None, marks=slow),
        pytest.param(Model(dtype=F16, rope=0, rank=32), 1, marks=slow),
        pytest.param(Model(cache_scale=0.75, padding=3), 65, marks=slow),
        pytest.param(Model(2, 192, 64, 128, 1024), 65, marks=slow),
    ],
)
@pytest.mark.parametrize("chunks", [None, {}], ids=["absorbed", "mixed"])
def test_both_forms_match_the_formula(backend, model, window, chunks):
    check(backend, MIXED, model, window, chunks)


@pytest.mark.parametrize("chunks", [pytest.param(None, marks=slow), {}], ids=["absorbed", "mixed"])
def test_holes_are_not_attended(backend, chunks):
    check(backend, HOLES, Model(padding=8), 40, chunks)


@pytest.mark.covering("model", backend=["xla", "pallas"])
@pytest.mark.parametrize(
    ("batch", "model", "window"),
    [
        (DRAFTS, Model(heads=40, cache_scale=2.0), 64),
        pytest.param(DECODES, Model(heads=80), 100, marks=slow),
        pytest.param(DECODES, Model(dtype=F32, cache_scale=2.0), None, marks=slow),
        pytest.param(Paged((1, 2), (5000, 4200)), Model(), None, marks=slow),
        pytest.param(HOLES, Model(dtype=F16, rope=0), None, marks=slow),
    ],
)
def test_latent_attention(backend, batch, model, window):
    check_latent_attention(backend, batch, model, window)


@pytest.mark.covering
@slow
@pytest.mark.parametrize(
    "chunks",
    [
        {"workspace": 80},
        {"workspace": 72, "decode_tokens": 0},
        {"workspace": 5, "decode_tokens": 70},
        {"decode_tokens": 2},
    ],
    ids=str,
)
def test_the_workspace_and_the_threshold_do_not_matter(backend, chunks):
    check(backend, MIXED, Model(dtype=F32), 40, chunks)


@pytest.mark.parametrize(
    ("model", "options", "requests"),
    [  # Each request's new tokens, its earlier ones, and whether it is expanded.
        (DOTS3, {}, [(1, 0, False), (33, 1024, False), (128, 1024, True), (40, 0, True)]),
        (DEEPSEEK, {}, [(64, 8000, False), (512, 8000, True), (0, 99, False), (512, 70000, False)]),
        (DOTS3, {"decode_tokens": 2}, [(2, 0, False), (3, 1024, True)]),
        (DOTS3, {"workspace": 600}, [(33, 0, True), (33, 1024, False), (128, 1024, False)]),
    ],
)
def test_each_request_takes_its_cheaper_form(model, options, requests):
    lengths, computed, expected = zip(*requests, strict=True)
    batch = Paged(lengths, computed, 128)
    chunks = options and rj.plan_mla_chunks(
        [], capacity=batch.capacity, window=model.window, **options
    )
    chosen = prefill_options(batch.capacity, model.window, chunks or None)
    up = jax.ShapeDtypeStruct((model.rank, 1, model.nope_dim + model.v_dim), BF16)
    paged = dataclasses.replace(
        batch_of(batch.plan()), page_size=128, per_layer=batch.capacity.pages
    )
    operands, mask = MLAInputs(None, up, None, None, model.rope_dim), Mask.of(True, model.window)
    limits = chosen["workspace"], chosen["decode_tokens"]
    rows = jax.jit(lambda paged: rows_to_expand(operands, paged, mask, *limits))(paged)
    assert tuple(rows[:-1] > 0) == expected


@pytest.mark.parametrize(("longest", "op"), [(16, "mla_decode"), (17, "mla_prefill")])
def test_a_capacity_of_short_requests_is_absorbed_with_no_loop(longest, op):
    batch = Paged((16, 3), (5, 0), longest=longest)
    q, up, cache, _ = Model().arrays(batch)
    ran = rj.backends_of(rj.mla_prefill, batch.padded(q), up, cache, batch.plan(), rope_dim=8)
    assert [name for name, _ in ran] == [op]


@slow
def test_the_expanded_form_on_xla_has_no_workspace():
    def temporary_bytes(width):
        capacity = dataclasses.replace(MIXED.capacity, pages_per_request=width)
        plan = rj.plan_batch([], page_table=[], capacity=capacity)
        q, up, cache, _ = Model().arrays(MIXED)
        op = jax.jit(jitted(rj.mla_prefill, rope_dim=8, backend="xla"))
        lowered = op.lower(MIXED.padded(q), up, cache, plan)
        return lowered.compile().memory_analysis().temp_size_in_bytes

    assert temporary_bytes(64 * 11) < 1.1 * temporary_bytes(11)


@pytest.mark.covering("page_size", backend=["pallas"])
@slow
@pytest.mark.parametrize("page_size", [1, 5, 64, 128])
def test_page_size_and_order_do_not_matter(backend, page_size):
    batch = dataclasses.replace(MIXED, page_size=page_size)
    first = check(backend, batch, Model(), 40, {})
    assert same_bits(first, check(backend, dataclasses.replace(batch, seed=1), Model(), 40, {}))


@slow
def test_the_default_chunks_of_any_batch_change_no_bit(backend):
    first = check(backend, MIXED, Model(padding=8), 40, {})
    assert same_bits(first, check(backend, MIXED, Model(padding=8), 40, {"computed": [0] * 7}))


def test_a_capacity_compiles_once_however_it_falls_into_chunks():
    q, up, cache, _ = Model().arrays(MIXED)
    chex.clear_trace_counter()

    @jax.jit
    @chex.assert_max_traces(n=1)
    def step(plan, chunks):
        return rj.mla_prefill(MIXED.padded(q), up, cache, plan, chunks, rope_dim=8, window=40)

    counts = []
    for lengths in ([], [1, 1], [30, 30], [45] * 2 + [1]):
        table = [[-1] * 3] * len(lengths)
        plan = rj.plan_batch(lengths, page_table=table, capacity=MIXED.capacity)
        chunks = rj.plan_mla_chunks(lengths, window=40, workspace=80, capacity=MIXED.capacity)
        assert not step(plan, chunks).any()
        counts.append(int(chunks.count))
    assert counts == [0, 0, 1, 2]


@slow
def test_fp8_queries_are_widened_exactly(backend):
    q, up, cache, _ = Model().arrays(MIXED, 40)
    op = jitted(rj.mla_prefill, rope_dim=8, window=40, backend=backend)
    q, rest = MIXED.padded(q).astype(FP8), (up, cache, MIXED.plan(), MIXED.chunks(window=40))
    assert same_bits(op(q, *rest), op(q.astype(BF16), *rest))


@slow
def test_a_stack_of_caches_with_other_data_between_pages(backend):
    q, up, cache, _ = Model().arrays(MIXED, 40)
    op = jitted(rj.mla_prefill, rope_dim=8, window=40, backend=backend)
    q, plans = MIXED.padded(q), (MIXED.plan(), MIXED.chunks(window=40))
    stack = np.full((2, len(cache), 19, cache.shape[-1]), np.nan, BF16)
    stack[1, :, :16] = cache
    options = {"rope_dim": 8, "window": 40, "page_stride": 19, "layer": 1, "backend": backend}
    assert same_bits(
        jitted(rj.mla_prefill, **options)(q, up, stack, *plans), op(q, up, cache, *plans)
    )


@pytest.mark.parametrize(
    ("dtype", "scale", "stride"), [(BF16, None, None), (FP8, 0.5, None), (F16, None, 20)]
)
def test_the_write_touches_only_the_used_columns_of_new_rows(backend, dtype, scale, stride):
    rng, batch = np.random.default_rng(0), HOLES
    new = normal(rng, sum(batch.lengths), 56, dtype=BF16)
    new[1, :2] = 1e4, -1e4
    stack = normal(rng, 2, batch.capacity.pages, stride or 16, 61, dtype=dtype)
    write = jitted(rj.write_latent_cache, cache_scale=scale, page_stride=stride, backend=backend)
    after = write(*np.split(batch.padded(new), [48], axis=1), stack, batch.plan(), layer=1)

    stored = np.clip(new.astype(F32) / scale, -448, 448) if scale else new
    for request, rows in enumerate(row_slices(batch.lengths)):
        slots = batch.slots(request)[batch.computed[request] :]
        page, offset = np.divmod(slots[slots >= 0], 16)
        stack[1, page, offset, :56] = stored[rows][slots >= 0].astype(dtype)
    assert same_bits(after, stack)


def test_a_write_with_no_rotary_key(backend):
    batch = Paged((2,), (1,), page_size=4)
    latent, cache = batch.padded(np.full((2, 3), 7, F32)), np.zeros((3, 4, 3), F32)
    after = rj.write_latent_cache(latent, None, cache, batch.plan(), backend=backend)
    cache[batch.table[0][0], 1:3] = 7
    assert same_bits(after, cache)
