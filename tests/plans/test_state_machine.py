"""A random server, checked against a model of who owns each page and slot.

It admits, forks and retires requests, evicts pages, and runs loops of verifies and commits on
tables that may be wrong. Each step must be refused, flagged or right, as the model says. Every
token is a number of its own. Attention gives the mean of its window, and a state is the sum so far.
"""

import collections
import dataclasses
import itertools

import hypothesis
import jax
import numpy as np
import pytest
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    initialize,
    invariant,
    precondition,
    rule,
    run_state_machine_as_test,
)

import recurrent_jax as rj
from tests.probes import counter_inputs
from tests.support import F32, row_slices

SIZE, WIDTH, WINDOW = 4, 8, 6  # Pages and blocks have the same size.
REQUESTS, LONGEST = 3, 4
POOL = REQUESTS * WIDTH
CAPACITY = rj.Capacity(
    tokens=REQUESTS * LONGEST,
    requests=REQUESTS,
    speculative_tokens=LONGEST,
    **{"pages": POOL, "page_size": SIZE, "pages_per_request": WIDTH},
    **{"slots": POOL, "block_size": SIZE, "blocks_per_request": WIDTH},
)
FAULTS = ("no last page", "no last slot", "no first slot", "page in use", "no computed")


@jax.jit
def serve(values, cache, pool, plan, accepted):
    """Each row's mean and sum, the flags, the cache and the pool, and the next plan."""
    v, (_, *rest) = values[:, None, None], counter_inputs(CAPACITY.tokens)
    _, cache = rj.write_kv_cache(v, v, cache, cache, plan, backend="xla")
    means = rj.paged_attention(0 * v, cache, cache, plan, window=WINDOW, backend="xla")
    prefilled, pool = rj.ssd_prefill(v, *rest, pool, plan, backend="xla")
    verified, records = rj.ssd_verify(v, *rest, pool, plan, backend="xla")
    pool, _ = rj.recoverssm_commit(records, None, pool, None, plan, accepted, backend="xla")
    outputs = means.ravel(), (prefilled + verified).ravel(), plan.overflowed
    return outputs, cache, pool, plan.advance(accepted)


def columns(tokens):
    return -(-tokens // SIZE)


@dataclasses.dataclass(eq=False)
class Request:
    tokens: list = dataclasses.field(default_factory=list)
    pages: list = dataclasses.field(default_factory=list)
    slots: list = dataclasses.field(default_factory=list)

    def fits(self, length):
        return columns(len(self.tokens) + length) <= min(len(self.pages), len(self.slots))


class Server(RuleBasedStateMachine):
    def __init__(self, events):
        super().__init__()
        self.events, self.requests, self.numbers = events, [], itertools.count(1)
        self.cache, self.pool = (
            np.full((POOL, SIZE, 1, 1), -1, F32),
            np.full((POOL, 1, 1, 1), -1, F32),
        )
        self.expected_cache, self.expected_pool = np.full((POOL, SIZE), -1), np.full(POOL, -1)

    @initialize()
    def start(self):
        self.requests = [Request(), Request()]

    @invariant()
    def memory_holds_what_its_owners_wrote(self):
        np.testing.assert_array_equal(np.reshape(self.cache, (POOL, SIZE)), self.expected_cache)
        np.testing.assert_array_equal(np.ravel(self.pool), self.expected_pool)

    def prefixes(self):
        """Each request's finished blocks whose state was saved, and whose window is resident."""
        return [
            Request(r.tokens[: n * SIZE], r.pages[:n], r.slots[:n])
            for r in self.requests
            for n in range(1, min(len(r.tokens) // SIZE + 1, WIDTH))
            if self.expected_pool[r.slots[n - 1]] == sum(r.tokens[: n * SIZE])
            and min(r.pages[max(n * SIZE - WINDOW + 1, 0) // SIZE : n]) >= 0
        ]

    @rule(data=st.data())
    def admit(self, data):
        """Shares a prefix if there is one. A full server retires its oldest request."""
        request = data.draw(st.sampled_from(self.prefixes() or [Request()]))
        self.requests = [*self.requests[1 - REQUESTS :], request]
        self.events["shared prefix"] += bool(request.tokens)

    @precondition(lambda self: any(len(r.tokens) >= SIZE + WINDOW for r in self.requests))
    @rule()
    def evict(self):
        for request in self.requests:
            behind = max(len(request.tokens) - WINDOW + 1, 0) // SIZE
            request.pages[:behind] = [-1] * behind
        self.events["eviction"] += 1

    @rule(data=st.data(), steps=st.integers(1, 4), stray_padding=st.booleans())
    def run_a_loop(self, data, steps, stray_padding):
        batch, metadata = self.schedule(data)
        if stray_padding and batch:
            # Like zeros in a table, the padding names a page and a slot that are in use.
            last = columns(len(batch[0].tokens) + metadata["lengths"][0]) - 1
            for name, owned in (("page_table", "pages"), ("slot_table", "slots")):
                for row, request in zip(metadata[name], batch, strict=True):
                    row[len(getattr(request, owned)) :] = getattr(batch[0], owned)[last]
        plan, stopped = rj.plan_batch(**metadata, capacity=CAPACITY), set()
        lengths = metadata["lengths"]
        for _ in range(steps):
            stopped |= {r for r, n in zip(batch, lengths, strict=True) if not r.fits(n)}
            values = np.fromiter(self.numbers, F32, CAPACITY.tokens)
            accepted = np.array([data.draw(st.integers(0, LONGEST)) for _ in range(REQUESTS)])
            outputs, self.cache, self.pool, plan = serve(
                values, self.cache, self.pool, plan, accepted
            )
            means, sums, flags = jax.device_get(outputs)
            assert flags[: len(batch)].tolist() == [request in stopped for request in batch]
            for i, (request, rows) in enumerate(zip(batch, row_slices(lengths), strict=True)):
                if request in stopped:
                    assert np.isnan([means[rows], sums[rows]]).all()
                    self.events["stray padding" if stray_padding else "overflow"] += 1
                else:
                    self.check(request, values[rows].tolist(), means[rows], sums[rows])
                    kept = accepted[i] if metadata["speculative"][i] else None
                    self.take_in(request, values[rows].tolist(), kept)
            self.memory_holds_what_its_owners_wrote()

    @rule(data=st.data())
    def plan_with_a_fault(self, data):
        batch, metadata = self.schedule(data)
        for fault, (i, request) in itertools.product(FAULTS, enumerate(batch)):
            pages, slots = metadata["page_table"].copy(), metadata["slot_table"].copy()
            wrong = metadata | {"page_table": pages, "slot_table": slots}
            first = len(request.tokens) // SIZE
            last = columns(len(request.tokens) + metadata["lengths"][i]) - 1
            elsewhere = [
                page
                for other in batch
                for column, page in enumerate(other.pages[: columns(len(other.tokens))])
                if column != last and page >= 0
            ]
            if fault == "no last page" and last:
                pages[i, last:], cause = -1, rf"page_table\[{i}\] is short"
            elif fault == "no last slot" and last:
                slots[i, last:], cause = -1, rf"slot_table\[{i}\] is short"
            elif fault == "no first slot" and first < last and metadata["speculative"][i]:
                slots[i, first], cause = -1, rf"slot_table\[{i}\]\[{first}\] is null"
            elif fault == "page in use" and elsewhere:
                pages[i, last] = page = data.draw(st.sampled_from(elsewhere))
                cause = f"page_table: .* page {page} "
            elif fault == "no computed" and metadata["speculative"][i]:
                wrong["computed"], cause = None, "computed must be given"
            else:
                continue
            with pytest.raises(ValueError, match=cause):
                rj.plan_batch(**wrong, capacity=CAPACITY)
            self.events[fault] += 1

    def schedule(self, data):
        """A valid batch, whose requests get memory for its first step and perhaps for more."""
        batch = [r for r in self.requests if len(r.tokens) + LONGEST <= WIDTH * SIZE]
        batch = data.draw(st.permutations(batch))
        lengths = [data.draw(st.integers(1, LONGEST)) for _ in batch]
        tables = np.full((2, len(batch), WIDTH), -1)
        for table, kind in zip(tables, ("pages", "slots"), strict=True):
            owned = {entry for request in self.requests for entry in getattr(request, kind)}
            free = (entry for entry in range(POOL) if entry not in owned)
            for row, request, length in zip(table, batch, lengths, strict=True):
                own = getattr(request, kind)
                wanted = columns(len(request.tokens) + length) + data.draw(st.integers(0, 2))
                own += itertools.islice(free, max(min(wanted, WIDTH) - len(own), 0))
                row[: len(own)] = own
        return batch, {
            "lengths": lengths,
            "computed": [len(request.tokens) for request in batch],
            "page_table": tables[0],
            "slot_table": tables[1],
            "speculative": [data.draw(st.booleans()) for _ in batch],
        }

    def check(self, request, new, means, sums):
        seen = [request.tokens + new[: n + 1] for n in range(len(new))]
        np.testing.assert_allclose(means, [np.mean(tokens[-WINDOW:]) for tokens in seen], 1e-5)
        assert sums.tolist() == list(map(sum, seen))

    def take_in(self, request, new, accepted):
        """Rejected drafts stay in the cache, and a commit also saves the end of a block."""
        start = len(request.tokens)
        for position, value in enumerate(new, start):
            self.expected_cache[request.pages[position // SIZE], position % SIZE] = value
        request.tokens += new[:accepted]
        for end in range(start + 1, len(request.tokens) + 1):
            if end == len(request.tokens) or (accepted is not None and end % SIZE == 0):
                self.expected_pool[request.slots[columns(end) - 1]] = sum(request.tokens[:end])
        self.events["rejected draft"] += len(request.tokens) < start + len(new)


def test_each_step_is_refused_flagged_or_right():
    events = collections.Counter()
    settings = hypothesis.settings(
        max_examples=40,
        stateful_step_count=20,
        derandomize=True,
        database=None,
        deadline=None,
        suppress_health_check=list(hypothesis.HealthCheck),
    )
    run_state_machine_as_test(lambda: Server(events), settings=settings)
    kinds = (*FAULTS, "shared prefix", "eviction", "overflow", "stray padding", "rejected draft")
    assert [kind for kind in kinds if not events[kind]] == []
