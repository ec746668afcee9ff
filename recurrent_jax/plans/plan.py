"""The plan: one batch's metadata, as a pytree whose shapes depend on its capacity alone."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Bool, Int

from pallas_kernels.batch import table as fields
from pallas_kernels.batch.commit import destinations
from pallas_kernels.batch.table import Batch, owners
from pallas_kernels.batch.tokens import Tokens
from pallas_kernels.common.indexing import div, iota
from recurrent_jax.plans.capacity import Capacity
from recurrent_jax.plans.description import describe_requests
from recurrent_jax.plans.metadata import (
    MAX_POSITION,
    Flags,
    Ints,
    check_unjoined,
    device_flags,
    device_vector,
    is_traced,
)
from recurrent_jax.plans.overflow import overflowed, retired, stop_requests
from recurrent_jax.plans.tokens import TokenMetadata, count_entries, offsets, recomputed


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Plan:
    """One step of a ragged batch, made by `plan_batch` and passed to ops as an ordinary argument.

    It says which packed rows belong to which request, and which slots and pages each one uses. It
    is a pytree whose shapes depend only on its capacity. Its properties work under `jit`, and those
    for requests have `capacity.requests` entries, of which the unused are empty requests.

    Attributes:
        capacity: Its static sizes.
    """

    _table: Array | np.ndarray
    capacity: Capacity = dataclasses.field(metadata={"static": True})

    def __repr__(self) -> str:
        """Shows the requests too, unless the plan is traced, abstract, joined or on many hosts."""
        table, capacity = self._table, self.capacity
        is_here = isinstance(table, np.ndarray) or (
            isinstance(table, Array)
            and not is_traced(table)
            and table.is_fully_addressable
            and not table.is_deleted()
        )
        if not is_here or table.shape != (offsets(capacity)[0] + count_entries(capacity),):
            return f"Plan({capacity})"
        return f"Plan({describe_requests(np.asarray(table), capacity)}, capacity={capacity})"

    @property
    def cu_seqlens(self) -> Int[Array, " requests+1"]:
        """int32 `[requests + 1]`. Request i owns the packed rows from entry i up to entry i + 1."""
        return batch_of(self).field(fields.START, iota(self.capacity.requests + 1))

    @property
    def lengths(self) -> Int[Array, " requests"]:
        """Each request's new tokens, as int32 `[requests]`."""
        return jnp.diff(self.cu_seqlens)

    @property
    def computed(self) -> Int[Array, " requests"]:
        """Each request's tokens before this step, as int32 `[requests]`."""
        return batch_of(self).column(fields.COMPUTED)

    @property
    def overflowed(self) -> Bool[Array, " requests"]:
        """Whether `advance` has stopped each request, as bool `[requests]`.

        It stops one whose next step does not fit its tables. Such a request gets NaN from the ops
        and writes nothing, and its `computed` stays at the tokens that were served. It remains
        stopped in every later step.
        """
        return overflowed(batch_of(self))

    @property
    def finished(self) -> Bool[Array, " requests"]:
        """Whether `advance` has retired each request, as bool `[requests]`.

        Such a request is null in every later step: it gets zeros from the ops on a pool or a cache,
        and its slot, its pages and its `computed` stay as they are.
        """
        return retired(batch_of(self))

    @property
    def positions(self) -> Int[Array, " tokens"]:
        """Each packed row's position in its request, as int32 `[tokens]`; 0 for padding."""
        batch, row = batch_of(self), iota(self.capacity.tokens)
        request = owners(batch, row)
        position = batch.field(fields.COMPUTED, request) + row - batch.field(fields.START, request)
        return jnp.where(row < batch.tokens, position, 0)

    @property
    def owners(self) -> Int[Array, " tokens"]:
        """Each packed row's request, as int32 `[tokens]`; −1 for padding."""
        batch, row = batch_of(self), iota(self.capacity.tokens)
        return jnp.where(row < batch.tokens, owners(batch, row), -1).astype(jnp.int32)

    @property
    def page_table(self) -> Int[Array, "requests pages_per_request"]:
        """Each request's cache pages, as int32 `[requests, pages_per_request]`.

        Holes are −1, and so is the whole row of a request that has overflowed or finished.
        """
        batch = batch_of(self)
        if not batch.pages_per_request:
            raise ValueError("plan has no pages: give plan_batch `page_table`")
        first = fields.FIELDS * (batch.requests + 1)
        entries = jnp.asarray(batch.table[first : first + batch.requests * batch.pages_per_request])
        return jnp.maximum(entries, -1).reshape(batch.requests, -1)

    @property
    def token_metadata(self) -> TokenMetadata:
        """What `qkvr_prep` reads from a plan with a `conv_table`, as vLLM's arrays."""
        starts = tokens_of(self).offsets
        _, *columns, table = jnp.split(jnp.asarray(self._table), starts)
        pages = jnp.maximum(table, -1).reshape(self.capacity.requests, -1)
        return TokenMetadata._make([*columns, pages])

    @property
    def checkpoint_offsets(self) -> Int[Array, " requests"]:
        """The new tokens before each request's checkpoint, as int32 `[requests]`; 0 for none."""
        return batch_of(self).column(fields.CHECKPOINT)

    @property
    def checkpoint_slots(self) -> Int[Array, " requests"]:
        """The slot of each request's checkpoint, as int32 `[requests]`; −1 for none."""
        return batch_of(self).column(fields.CHECKPOINT_SLOT)

    @property
    def speculative_rows(self) -> Int[Array, " requests"]:
        """The numbers of the speculative requests in order, and then −1, as int32 `[requests]`."""
        flags = speculative_flags(self)
        return jnp.flatnonzero(flags, size=len(flags), fill_value=-1).astype(jnp.int32)

    def advance(self, accepted: Ints | None = None, *, finished: Flags | None = None) -> "Plan":
        """Makes the next step's plan, with the same lengths. It works under `jit` and `lax.scan`.

        Requests move past their tokens, and resume from the slots that were written. Checkpoints
        are dropped. The tables stay, so plan them for the whole loop. A request is stopped, and
        shows in `overflowed`, once it needs a page or a slot that is missing or is in use.

        Args:
            accepted: Integers `[capacity.requests]`, which may be traced: how many of its tokens
                each request keeps, clamped to 0 … its length; all by default. With slots, only
                speculative requests read it, since other states have taken in every token that they
                were given.
            finished: Booleans `[capacity.requests]`, which may be traced: the requests that end
                with this step, such as at a stop token. None by default. They keep this step's
                tokens, and stay retired whatever later calls say.

        Returns:
            A `Plan` of the same capacity.
        """
        if accepted is not None and self.capacity.slots and not self.capacity.speculative_tokens:
            raise ValueError(
                "accepted cannot take tokens back out of a recurrent state: set "
                "capacity.speculative_tokens, and use the verify ops"
            )
        counts = None if accepted is None else accepted_counts(self, accepted)
        if finished is not None:
            finished = device_flags("finished", finished, self.capacity.requests)
        advanced: Plan = _advance(self, counts, finished)
        return advanced


@jax.jit
def _advance(plan: Plan, accepted: Array | None, finished: Array | None) -> Plan:
    batch, capacity = batch_of(plan), plan.capacity
    requests, speculative = iota(batch.requests), batch.column(fields.SPECULATIVE) > 0
    lengths = steps = jnp.where(plan.overflowed | plan.finished, 0, plan.lengths)
    if accepted is not None:
        steps = jnp.clip(accepted, 0, lengths)
        if batch.speculative_tokens:
            steps = jnp.where(speculative, steps, lengths)
    committed, _ = destinations(batch, requests, steps)
    written = jnp.where(speculative, committed.slot, batch.column(fields.TARGET))
    computed = jnp.minimum(plan.computed + steps, MAX_POSITION)
    changes = {
        fields.COMPUTED: computed,
        fields.SOURCE: jnp.where(steps > 0, written, batch.column(fields.SOURCE)),
        fields.CHECKPOINT: jnp.zeros_like(steps),
        fields.CHECKPOINT_SLOT: jnp.full_like(steps, -1),
    }
    if batch.block_size:
        column = div(jnp.maximum(computed + lengths - 1, 0), batch.block_size)
        slot = batch.block_slot(requests, column)
        for field in (fields.TARGET, fields.SPECULATIVE_TARGET):
            changes[field] = jnp.where(batch.column(field) >= 0, slot, -1)
    after = batch.with_fields(changes)
    if capacity.pages or capacity.block_size or finished is not None:
        ended = jnp.zeros(batch.requests, bool) if finished is None else finished
        after = stop_requests(batch, after, capacity, ended)
    if capacity.conv_pages:
        after = after.with_entries(offsets(capacity)[0], recomputed(after, capacity))
    return Plan(after.table, capacity)


def batch_of(plan: Plan) -> Batch:
    """Returns the view of a plan that backends read, not yet tied to a pool or cache."""
    if not isinstance(plan, Plan):
        raise TypeError(f"plan must be a Plan from plan_batch, got {type(plan).__name__}")
    capacity = plan.capacity
    check_unjoined("plan", plan._table, offsets(capacity)[0] + count_entries(capacity))
    return Batch(
        jnp.asarray(plan._table),
        requests=capacity.requests,
        longest=min(capacity.tokens, capacity.tokens_per_request or capacity.tokens),
        pages_per_request=capacity.pages_per_request or 0,
        blocks_per_request=capacity.blocks_per_request or 0,
        block_size=capacity.block_size or 0,
        speculative_tokens=capacity.speculative_tokens or 0,
        checkpoints=capacity.checkpoints,
    )


def tokens_of(plan: Plan) -> Tokens:
    """Returns the per-token view of a plan that the backends of `qkvr_prep` read."""
    capacity = plan.capacity
    if capacity.conv_pages_per_request is None:
        raise ValueError("plan has no conv pages: give plan_batch `conv_table`")
    starts = offsets(capacity)
    arrays = (batch_of(plan).table,) * len(starts)
    width = capacity.conv_pages_per_request
    return Tokens(arrays, starts, capacity.requests, width, batch_of(plan).tokens_offset)


def speculative_flags(plan: Plan) -> Bool[Array, " requests"]:
    return batch_of(plan).column(fields.SPECULATIVE) > 0


def accepted_counts(plan: Plan, accepted: Ints) -> Array:
    return device_vector("accepted", accepted, plan.capacity.requests, "capacity.requests")
