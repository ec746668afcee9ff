"""The docstring text that the planners share. See `documented`."""

PLANNING = {
    "host": """
        It runs on the host in NumPy, outside `jax.jit`. Integers may come as lists, NumPy arrays or
        concrete JAX arrays.
    """,
    "lengths": """
        lengths: Integers `[requests]`: each request's new tokens, in the order of the packed rows.
            0 is allowed.
    """,
    "capacity": """
        capacity: The static sizes of the plan. Plans of one capacity share a compilation.
    """,
    "source_slots": """
        source_slots: Integers `[requests]`: the slots to read, if not those that are written, which
            is the default. Many requests may read a slot that none writes.
    """,
    "conv_table": """
        conv_table: Integers `[requests, width]`: each request's pages of the conv cache of
            `qkvr_prep`, in order. Pages may be recycled, as long as no token's place is written
            twice in the step, or both read and written. None by default.
    """,
    "slot_table": """
        slot_table: Integers `[requests, width]`: each request's slot for each block of
            `capacity.block_size` tokens, as a prefix cache needs (vLLM's align mode). A request
            writes the slot of its last new token, so `slots` must be that or null. Without `slots`
            it reads that of its last computed token. None by default.
    """,
    "checkpoints": """
        checkpoint_policy: A `CheckpointPolicy`, which chooses where each prefill saves an extra
            state, and takes the slot for it from `slot_table`. None by default.
        checkpoint_offsets, checkpoint_slots: Integers `[requests]`, in place of a policy: the state
            after so many new tokens, a multiple of `CHECKPOINT_ALIGNMENT`, is also saved to that
            slot. An offset of 0 or a null slot saves none, which is the default.
    """,
    "speculative": """
        speculative: Booleans `[requests]`, or one for all: which requests are verified and then
            committed. Prefill and decode ops skip those, and verify ops skip the others. None by
            default.
    """,
    "result": """
        Returns:
            The `Plan`, to pass to every op and layer of the step.

        Raises:
            TypeError, ValueError: For metadata that is malformed, over capacity or in conflict.
    """,
}
