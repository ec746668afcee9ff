"""Works out on the device what follows a verify: a commit's slots, and vLLM's bookkeeping."""

import dataclasses

import jax
import jax.numpy as jnp
from jax import Array
from jaxtyping import Int

from pallas_kernels.batch.commit import destinations
from pallas_kernels.common.indexing import iota
from recurrent_jax.plans.metadata import MAX_POSITION, Ints, device_vector
from recurrent_jax.plans.plan import Plan, accepted_counts, batch_of


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class CommitPlan:
    """What `recoverssm_commit` does for each request. One that commits nothing has 0 and −1.

    Attributes:
        lengths: int32 `[requests]`: the accepted counts, clamped.
        final_slots: int32 `[requests]`: the slot that takes the state after them; if it is null,
            nothing is written.
        boundary_lengths: int32 `[requests]`: with a slot table, the tokens that would complete the
            current block.
        boundary_slots: int32 `[requests]`: the slot that takes the state after those, if they were
            accepted.
    """

    lengths: Int[Array, " requests"]
    final_slots: Int[Array, " requests"]
    boundary_lengths: Int[Array, " requests"]
    boundary_slots: Int[Array, " requests"]


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class PostprocessMetadata:
    """What `recoverssm_postprocess` needs of a batch, under vLLM's names.

    Attributes:
        num_spec_decodes: int32 `[]`: the number of speculative requests.
        request_indices: int32 `[requests]`: their numbers, and then −1.
        block_table: int32 `[requests, blocks]`: the slot table.
        num_computed_tokens: int32 `[requests]`: each request's tokens before this step.
        block_size: The tokens that each entry of the table stands for. It is static.
    """

    num_spec_decodes: Int[Array, ""]
    request_indices: Int[Array, " requests"]
    block_table: Int[Array, "requests blocks"]
    num_computed_tokens: Int[Array, " requests"]
    block_size: int = dataclasses.field(metadata={"static": True})


def plan_commit(plan: Plan, accepted: Ints) -> CommitPlan:
    """Shows what `recoverssm_commit` would write for these counts. It works under `jit`.

    A commit does not need the result, since it works this out itself.

    Args:
        plan: From `plan_batch`, with `speculative` requests.
        accepted: Integers `[capacity.requests]`, which may be traced: each request's accepted
            drafts + 1.

    Returns:
        The `CommitPlan`.
    """
    batch = batch_of(plan)
    require_speculation(plan)
    final, boundary = destinations(batch, iota(batch.requests), accepted_counts(plan, accepted))
    return CommitPlan(final.length, final.slot, boundary.length, boundary.slot)


def recoverssm_metadata(plan: Plan) -> PostprocessMetadata | None:
    """Gathers the input of `recoverssm_postprocess` from a plan. It works under `jit`.

    Args:
        plan: From `plan_batch`, with `speculative` requests.

    Returns:
        The `PostprocessMetadata` if the plan has a slot table (vLLM's align mode), or else None.
    """
    batch = batch_of(plan)
    require_speculation(plan)
    if not batch.block_size:
        return None
    rows = plan.speculative_rows
    table = batch.block_slot(iota(batch.requests)[:, None], iota(batch.blocks_per_request))
    count = jnp.sum(rows >= 0, dtype=jnp.int32)
    return PostprocessMetadata(count, rows, table, plan.computed, batch.block_size)


def recoverssm_postprocess(
    metadata: PostprocessMetadata,
    accepted: Ints,
    idx_mapping: Ints,
    running_columns: Ints,
    last_accepted: Ints,
) -> tuple[Int[Array, " persistent"], Int[Array, " persistent"]]:
    """Updates two arrays that vLLM keeps for its requests, after a commit with a slot table.

    It works under `jit`. `persistent` is the number of requests that the server keeps track of.

    Args:
        metadata: From `recoverssm_metadata`.
        accepted: Integers `[capacity.requests]`: each request's accepted drafts + 1. Unlike in the
            commit, they are not clamped to the lengths.
        idx_mapping: Integers `[capacity.requests]`: each request's index in the two arrays. One
            outside them is skipped.
        running_columns: Integers `[persistent]`: the slot table's column that holds each request's
            state.
        last_accepted: Integers `[persistent]`: each request's last accepted count. A committed
            request gets 1, since no drafts are pending.

    Returns:
        `running_columns` and `last_accepted` as int32, updated for the speculative requests.
    """
    if not isinstance(metadata, PostprocessMetadata):
        raise TypeError(
            "metadata must come from recoverssm_metadata, for a plan with a slot_table; got "
            f"{type(metadata).__name__}"
        )
    requests, width = metadata.block_table.shape
    kept = device_vector("accepted", accepted, requests, "capacity.requests")
    mapping = device_vector("idx_mapping", idx_mapping, requests, "capacity.requests")
    columns = device_vector("running_columns", running_columns)
    counts = device_vector("last_accepted", last_accepted, len(columns), "as running_columns")

    rows = metadata.request_indices
    index = jnp.where((rows >= 0) & (mapping[rows] >= 0), mapping[rows], len(columns))
    last = metadata.num_computed_tokens - 1 + jnp.clip(kept, -MAX_POSITION, MAX_POSITION)
    column = jnp.clip(last // metadata.block_size, 0, width - 1)[rows]
    return columns.at[index].set(column, mode="drop"), counts.at[index].set(1, mode="drop")


def require_speculation(plan: Plan) -> None:
    if plan.capacity.speculative_tokens is None:
        raise ValueError(
            "plan has no speculative requests: set capacity.speculative_tokens, and give "
            "plan_batch `speculative`"
        )
