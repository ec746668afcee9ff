"""Checkpoints and speculation give the results of plain decoding, for every recurrence."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import recurrent_jax as rj
from tests.recurrences import FAMILIES, blank_pools, commit, draw, pack, part, plain, run
from tests.support import assert_close, row_slices, same_bits

pytestmark = [pytest.mark.slow, pytest.mark.parametrize("family", FAMILIES)]


def assert_holds(pools, slot, family, tokens, params):
    _, state, history = plain(family, tokens, params)
    assert_close(pools[0][slot], state)
    assert same_bits(pools[1][slot], history)


@pytest.mark.covering("family", backend=["pallas"])
@pytest.mark.parametrize("seed", range(3))
def test_resuming_from_a_checkpoint_equals_an_uninterrupted_prefill(backend, family, seed):
    rng = np.random.default_rng(seed)
    capacity = rj.Capacity(tokens=400, requests=4, slots=9, checkpoints=True)
    before, offsets = rng.integers(1, 20, 3), 16 * rng.integers(1, 6, 3)
    totals = before + offsets + rng.integers(1, 30, 3)
    requests, params = zip(*(draw(rng, family, total) for total in totals), strict=True)

    def step(pools, first, end, **metadata):
        tokens = pack(list(map(part, requests, first, end)), capacity)
        plan = rj.plan_batch(end - first, computed=first, capacity=capacity, **metadata)
        return run("prefill", family, tokens, params[0], pools, plan, backend=backend)

    _, pools = step(blank_pools(9), 0 * before, before, slots=[0, 1, 2])
    saving = {"checkpoint_offsets": offsets, "checkpoint_slots": [3, 4, 5]}
    _, pools = step(pools, before, totals, slots=[0, 1, 2], **saving)
    y, pools = step(pools, before + offsets, totals, source_slots=[3, 4, 5], slots=[6, 7, 8])

    for i, rows in enumerate(row_slices(totals - before - offsets)):
        saved = before[i] + offsets[i]
        assert_close(y[rows], plain(family, requests[i], params[0])[0][saved:])
        assert_holds(pools, 3 + i, family, part(requests[i], 0, saved), params[0])
        for slot in (i, 6 + i):
            assert_holds(pools, slot, family, requests[i], params[0])


@pytest.mark.covering("family", backend=["pallas"])
@pytest.mark.covering("block_size", backend=["xla", "pallas"])
@pytest.mark.parametrize("block_size", [None, 5], ids=["plain", "align"])
@pytest.mark.parametrize("seed", range(2))
def test_verifies_and_commits_equal_plain_decoding(backend, family, block_size, seed):
    rng = np.random.default_rng(seed)
    table = rng.permutation(60).reshape(3, 20)
    blocks = {"block_size": block_size, "blocks_per_request": 20} if block_size else {}
    capacity = rj.Capacity(tokens=24, requests=4, slots=60, speculative_tokens=4, **blocks)
    requests, params = zip(*(draw(rng, family, 100) for _ in range(3)), strict=True)
    expected = [plain(family, tokens, params[0])[0] for tokens in requests]
    pools, done, finished_blocks, counts = blank_pools(60), np.zeros(3, int), set(), set()

    for _ in range(12):
        speculative = rng.random(3) < 0.75
        lengths = np.where(speculative, rng.integers(0, 5, 3), rng.integers(0, 8, 3))
        accepted = rng.integers(0, 6, 4)
        kept = np.where(speculative, np.minimum(accepted[:3], lengths), lengths)
        pieces = [part(requests[i], done[i], done[i] + kept[i]) for i in range(3)]
        rejected = [draw(rng, family, n)[0] for n in lengths - kept]
        tokens = pack(
            [piece for pair in zip(pieces, rejected, strict=True) for piece in pair], capacity
        )
        places = {"slot_table": table} if block_size else {"slots": table[:, 0]}
        plan = rj.plan_batch(
            lengths, computed=done, speculative=speculative, capacity=capacity, **places
        )

        prefilled, pools = run("prefill", family, tokens, params[0], pools, plan, backend=backend)
        verified, saved = run("verify", family, tokens, params[0], pools, plan, backend=backend)
        pools = commit(*saved, *pools, plan, accepted, backend=backend)

        y = np.asarray(prefilled + verified)
        assert not y[lengths.sum() :].any()
        for i, rows in enumerate(row_slices(lengths)):
            if kept[i]:
                assert_close(y[rows][: kept[i]], expected[i][done[i] :][: kept[i]])
            if block_size and speculative[i] and done[i] % block_size + kept[i] >= block_size:
                finished_blocks.add((i, done[i] // block_size))
        counts |= set(kept[speculative & (lengths > 0)])
        done += kept
        assert plan.advance(accepted).computed[:3].tolist() == done.tolist()

    assert {0, 1, 2} <= counts
    assert finished_blocks or not block_size
    for i in range(3):
        slot = table[i, (done[i] - 1) // block_size if block_size else 0]
        assert_holds(pools, slot, family, part(requests[i], 0, done[i]), params[0])
    for i, column in finished_blocks:
        whole = part(requests[i], 0, (column + 1) * block_size)
        assert_holds(pools, table[i, column], family, whole, params[0])


@pytest.mark.covering
def test_a_speculative_loop_over_stacked_layers_stays_on_the_device(backend, family):
    rng = np.random.default_rng(0)
    blocks = {"block_size": 4, "blocks_per_request": 5}
    capacity = rj.Capacity(tokens=3, requests=1, slots=5, speculative_tokens=3, **blocks)
    plan = rj.plan_batch(
        [3], computed=[0], slot_table=[[3, 0, 4, 1, 2]], speculative=True, capacity=capacity
    )
    layers, params = zip(*(draw(rng, family, 13) for _ in range(2)), strict=True)
    stacked = jax.tree.map(lambda *x: jnp.stack(x), *layers)

    def step(carry, accepted):
        pools, plan = carry

        def verify(i):
            tokens = jax.tree.map(
                lambda x: jax.lax.dynamic_slice_in_dim(x[i], plan.computed[0], 3), stacked
            )
            return run("verify", family, tokens, params[0], pools, plan, i, backend=backend)[1]

        pools = commit(*jax.lax.map(verify, jnp.arange(2)), *pools, plan, accepted, backend=backend)
        return (pools, plan.advance(accepted)), None

    (pools, _), _ = jax.lax.scan(
        step, (blank_pools(2, 5), plan), np.array([[3], [0], [2], [3], [2]])
    )

    for i, tokens in enumerate(layers):
        own = pools[0][i], pools[1][i]
        for slot, length in ((3, 4), (0, 8), (4, 10)):
            assert_holds(own, slot, family, part(tokens, 0, length), params[0])
        assert np.isnan(own[0][1:3]).all()
