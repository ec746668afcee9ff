"""The scheduler: which requests run in a step, and on which slots and pages.

Slots are in align mode, with blocks as long as pages. Prefill chunks start on a block's boundary,
so the slot of a finished block always holds the state at that block's end, and can be cached.
"""

import collections
import dataclasses
import math
import operator
import random
from collections.abc import Collection, Iterator, Sequence
from typing import TypeAlias

import jax
import numpy as np

import recurrent_jax as rj
from examples.serving.memory import Allocator, Prefix, PrefixCache
from examples.serving.model import Model, Tree
from examples.serving.sampling import Sampling, ngram_drafts, sampling_step


@dataclasses.dataclass(frozen=True)
class Settings:
    tokens: int = 128  # In a step.
    requests: int = 4  # In a step.
    context: int = 1024  # The most tokens in a request.
    block: int = 16
    slots: int = 32
    pages: int = 256
    drafts: int = 3
    prefix_cache: bool = True
    evict: bool = True  # Whether to free the pages that a sliding window has left behind.

    def __post_init__(self) -> None:
        if self.block < 1 or self.block % rj.CHECKPOINT_ALIGNMENT:
            raise ValueError(f"block must be a multiple of {rj.CHECKPOINT_ALIGNMENT}")
        # A request may read one slot, and write a checkpoint and its running state.
        for name, least in (("tokens", self.block), ("slots", 3), ("drafts", 0)):
            if getattr(self, name) < least:
                raise ValueError(f"{name} must be at least {least}, got {getattr(self, name)}")


@dataclasses.dataclass(eq=False)
class Request:
    tokens: list[int]  # The prompt, and then the output.
    prompt_length: int
    limit: int  # It ends at so many tokens, or at one of `stop`.
    stop: Collection[int]
    temperature: float
    seed: int
    computed: int = 0
    pages: list[int] = dataclasses.field(default_factory=list)  # −1 once evicted.
    slots: dict[int, int] = dataclasses.field(default_factory=dict)  # By block.
    done: bool = False

    @property
    def output(self) -> list[int]:
        return self.tokens[self.prompt_length :]

    @property
    def pending(self) -> int:
        return len(self.tokens) - self.computed


Batch: TypeAlias = dict[Request, list[int]]  # Each request's new tokens, drafts included.


class Engine:
    """`stats` counts the steps, and the tokens of each kind."""

    def __init__(self, model: Model, weights: Tree, settings: Settings) -> None:
        self.model, self.weights, self.settings = model, weights, settings
        block, window = settings.block, 1 + settings.drafts
        self._blocks = -(-settings.context // block)
        mixed = rj.Capacity(
            tokens=settings.tokens,
            requests=settings.requests,
            slots=settings.slots,
            block_size=block,
            blocks_per_request=self._blocks,
            pages=settings.pages,
            page_size=block,
            pages_per_request=self._blocks,
            checkpoints=settings.prefix_cache,
            speculative_tokens=window if settings.drafts else None,
        )
        decode = dataclasses.replace(
            mixed, tokens=settings.requests * window, tokens_per_request=window, checkpoints=False
        )
        self._capacities = {True: mixed, False: decode}
        self._window = model.window if settings.evict else None
        self._policy = rj.CheckpointPolicy(hash_block_size=block)
        self.caches = model.init_caches(mixed, weights["embedding"].dtype)
        self.slots, self.pages = Allocator(settings.slots), Allocator(settings.pages)
        self.prefixes = PrefixCache(self.slots, self.pages, block)
        self.waiting: collections.deque[Request] = collections.deque()
        self.running: list[Request] = []  # The oldest first.
        self.stats: collections.Counter[str] = collections.Counter()
        for kind in self._capacities:  # Empty batches compile all that will ever run.
            self._run({}, mixed=kind)

    def submit(
        self,
        prompt: Sequence[int],
        max_new: int,
        stop: Collection[int] = (),
        *,
        temperature: float = 0,
        seed: int | None = None,
    ) -> Request:
        """Queues a request. Its tokens depend on `seed` alone, which by default is drawn afresh."""
        try:
            tokens, max_new = list(map(operator.index, prompt)), operator.index(max_new)
            stop, settings = frozenset(map(operator.index, stop)), self.settings
        except TypeError as error:
            raise TypeError(f"prompt and stop hold integers, and max_new is one: {error}") from None
        limit, vocabulary = len(tokens) + max_new, len(self.weights["embedding"])
        if not tokens or max_new < 1:
            raise ValueError("a request needs a prompt, and max_new of at least 1")
        if not 0 <= min(tokens) <= max(tokens) < vocabulary:
            raise ValueError(f"the prompt has tokens outside the vocabulary of {vocabulary}")
        seed = random.getrandbits(32) if seed is None else operator.index(seed)
        if not (0 <= temperature < math.inf and 0 <= seed < 2**32):
            raise ValueError(f"needs temperature ≥ 0 and a 32-bit seed, got {temperature}, {seed}")
        most = settings.pages * settings.block
        if self._window and self._window + settings.tokens + 2 * settings.block <= most:
            most = settings.context  # A window and a step's tokens fit, and no more is ever held.
        if limit > (most := min(settings.context, most)):
            raise ValueError(f"the request needs {limit} tokens, but context and pages hold {most}")
        self.waiting.append(Request(tokens, len(tokens), limit, stop, temperature, seed))
        return self.waiting[-1]

    def stream(self) -> Iterator[tuple[Request, int]]:
        """Each new token, until every request is done."""
        while self.waiting or self.running:
            yield from self.step()

    def step(self) -> list[tuple[Request, int]]:
        batch = self._schedule()
        samples = self._run(batch, mixed=any(request.pending > 1 for request in batch))
        self.stats["steps"] += 1
        return [
            (request, token)
            for (request, new), kept in zip(batch.items(), samples, strict=True)
            for token in self._advance(request, len(new), kept)
        ]

    def _schedule(self) -> Batch:
        """Serves the oldest first. When memory is short, the youngest starts again later."""
        batch: Batch = {}
        for request in self.running:
            while not self._add(request, batch):
                self._requeue(youngest := self.running[-1])
                self.stats["preemptions"] += 1
                if youngest is request:
                    return batch
        while self.waiting and len(self.running) < self.settings.requests:
            self.running.append(request := self.waiting.popleft())
            if prefix := self.prefixes.longest(request.tokens):
                self.slots.share([prefix.slot])
                self.pages.share(prefix.pages)
                request.slots = {len(prefix.pages) - 1: prefix.slot}
                request.pages = list(prefix.pages)
                request.computed = len(prefix.pages) * self.settings.block
            if not self._add(request, batch) or request not in batch:
                self._requeue(request)
                break
            self.stats["cached"] += request.computed
        return batch

    def _add(self, request: Request, batch: Batch) -> bool:
        """Gives the request what is left of the step's tokens. False if memory is short."""
        block, start = self.settings.block, request.computed
        budget = self.settings.tokens - sum(map(len, batch.values()))
        count = request.pending if request.pending <= budget else budget // block * block
        if not count:
            return True
        new = request.tokens[start : start + count]
        if request.pending == 1:
            room = min(self.settings.drafts, budget - 1, request.limit - len(request.tokens) - 1)
            new += ngram_drafts(request.tokens, room)
        last = (start + len(new) - 1) // block
        written = {last}
        if request.pending == 1:
            written.add(start // block)  # A commit may stop before the last block, or pass it.
        elif self.settings.prefix_cache:
            written.update(self._policy.choose([count], [start], block)[1].tolist())
        blocks, pages = written - {-1, *request.slots}, last + 1 - len(request.pages)
        if not self._make_room(len(blocks), pages):
            return False
        request.slots |= {column: self.slots.take() for column in blocks}
        request.pages += [self.pages.take() for _ in range(pages)]
        batch[request] = new
        return True

    def _make_room(self, slots: int, pages: int) -> bool:
        """Evicts cached prefixes, but only if that can free enough."""
        while len(self.slots.free) < slots or len(self.pages.free) < pages:
            held_slots = {slot for request in self.running for slot in request.slots.values()}
            held_pages = {page for request in self.running for page in request.pages} - {-1}
            fits = len(held_slots) + slots <= self.settings.slots
            if not (fits and len(held_pages) + pages <= self.settings.pages):
                return False
            self.prefixes.evict()
        return True

    def _run(self, batch: Batch, mixed: bool) -> list[list[int]]:
        """The tokens that the model gives each request."""
        capacity = self._capacities[mixed]
        page_table, slot_table = np.full((2, len(batch), self._blocks), -1)
        tokens = np.zeros(capacity.tokens, np.int32)
        rows = np.zeros((capacity.requests, 1 + self.settings.drafts), np.int32)
        temperatures, seeds = (np.zeros(capacity.requests, x) for x in (np.float32, np.uint32))
        end = 0
        for i, (request, new) in enumerate(batch.items()):
            page_table[i, : len(request.pages)] = request.pages
            slot_table[i, list(request.slots)] = list(request.slots.values())
            start, end = end, end + len(new)
            tokens[start:end], temperatures[i], seeds[i] = new, request.temperature, request.seed
            rows[i] = np.minimum(start + request.pending - 1 + np.arange(rows.shape[1]), end - 1)
        plan = rj.plan_batch(
            [len(new) for new in batch.values()],
            computed=[request.computed for request in batch],
            page_table=page_table,
            slot_table=slot_table,
            checkpoint_policy=self._policy if capacity.checkpoints else None,
            speculative=[r.pending == 1 for r in batch] if self.settings.drafts else None,
            capacity=capacity,
        )
        *results, self.caches = sampling_step(
            self.model,
            self.weights,
            self.caches,
            tokens,
            rows,
            Sampling(temperatures, seeds),
            plan,
            mixed,
        )
        sampled, accepted = jax.device_get(results)
        return [sampled[i, : accepted[i]].tolist() for i in range(len(batch))]

    def _advance(self, request: Request, count: int, samples: list[int]) -> list[int]:
        """Moves a request past its step, and returns its new output."""
        if request.pending == 1:
            self.stats.update(decoded=1, accepted=len(samples) - 1, rejected=count - len(samples))
            count = len(samples)
        else:
            self.stats["prefilled"] += count
        samples = samples if count >= request.pending else []  # Or its prefill goes on.
        request.tokens += samples
        request.computed += count

        block = self.settings.block
        for column, slot in sorted(request.slots.items()):
            end = (column + 1) * block
            if self.settings.prefix_cache and request.computed - count < end <= request.computed:
                prefix = Prefix(tuple(self._evicted(request.pages[: column + 1], end)), slot)
                self.prefixes.add(request.tokens[:end], prefix)
            if column != (request.computed - 1) // block:
                self.slots.release([request.slots.pop(column)])
        kept = self._evicted(request.pages, request.computed)
        self.pages.release(old for old, new in zip(request.pages, kept, strict=True) if new < 0)
        request.pages = kept

        if stops := [i for i, token in enumerate(samples) if token in request.stop]:
            del request.tokens[len(request.tokens) - len(samples) + stops[0] + 1 :]
            samples = samples[: stops[0] + 1]
        if stops or len(request.tokens) == request.limit:
            request.done = True
            self._release(request)
        return samples

    def _evicted(self, pages: list[int], computed: int) -> list[int]:
        """Makes holes of the pages behind the window. A token sees the `window − 1` before it."""
        behind = max(computed - self._window + 1, 0) // self.settings.block if self._window else 0
        return [-1] * behind + pages[behind:]

    def _requeue(self, request: Request) -> None:
        self._release(request)
        self.waiting.appendleft(request)

    def _release(self, request: Request) -> None:
        self.running.remove(request)
        self.slots.release(request.slots.values())
        self.pages.release(request.pages)
        request.computed, request.slots, request.pages = 0, {}, []
