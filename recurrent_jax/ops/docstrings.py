"""The docstring text that ops of several families share. See `documented`."""

COMMON = {
    "dtypes": """
        Floating arrays are bfloat16, float16 or float32, and may differ in dtype unless their
        entries say otherwise. Sums are taken in float32.
    """,
    "backend": """
        backend: "auto", the default, takes the fastest backend that supports the call on this
            device. "reference", "xla", "pallas", "triton" or "mosaic" runs that backend, or raises
            with the reason why it cannot.
    """,
    "layer": """
        layer: An integer, which may be traced. It says that the pools or caches have a leading axis
            of layers, and picks one without copying it. None by default, for no such axis. One
            outside the stack is refused; if it is traced, nothing is written, and reads give NaN.
    """,
    "lengths_plan": """
        plan: From `plan_batch`. Only its lengths are read, to tell which rows belong to which
            request. `tokens` and `requests` are those of its capacity.
    """,
    "slots_plan": """
        plan: From `plan_batch`, with slots. It says which rows belong to which request, and which
            slot of the pool each one reads and writes. `tokens` is that of its capacity.
    """,
    "decode_plan": """
        plan: From `plan_batch`, with slots and `capacity.tokens_per_request=1`. It says which slot
            of the pool each request reads and writes. `tokens` is that of its capacity.
    """,
    "verify_plan": """
        plan: From `plan_batch`, with slots and `speculative` requests. It says which rows belong to
            which request, and which slot of the pool each one reads. `tokens` is that of its
            capacity.
    """,
    "pages_plan": """
        plan: From `plan_batch`, with a `page_table`. It says which rows belong to which request,
            and which pages hold its tokens. `tokens` and `page_size` are those of its capacity.
    """,
    "segment_ids": """
        segment_ids: Integers `[batch, time]`, which may be traced. Each run of equal ids is a
            document, which is computed as if it were alone. So padding is one more run, and an id
            may come back. None by default, for one document in each row.
    """,
    "document_states": """
        $segment_ids
            The initial state enters a row's first document, and the final state leaves its last.
    """,
    "sequence_axis": """
        sequence_axis: Inside `jax.shard_map`, the mesh axis over which time is cut. The initial and
            final states are then the whole sequence's, the same on every device. None by default.
    """,
    "prefill": """
        Requests may have any lengths. Each resumes from its slot of the pool, or starts from zeros
        if it has no computed tokens, and leaves its final state there. The plan's checkpoints are
        saved too. The op has no gradient.
    """,
    "decode": """
        Each request resumes from its slot of the pool, or starts from zeros if it has no computed
        tokens, and leaves its new state there. It is faster than the prefill op, with the same
        result. The op has no gradient.
    """,
    "verify": """
        Each speculative request starts from its slot of the pool, but nothing is written. Once the
        accepted counts are known, `recoverssm_commit` moves the states on. The op has no gradient.
    """,
    "served": """
        It is zero for padding rows and null slots, and NaN for a request that has overflowed.
    """,
    "verified": "It is zero for padding rows and for requests that are not speculative.",
    "accepted": """
        accepted: Integers `[capacity.requests]`, which may be traced: each request's accepted
            drafts + 1. They are clamped to 0 … the request's length, and 0 changes nothing.
    """,
}
