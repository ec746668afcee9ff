"""The docstring text that the layers share. See `documented`."""

from recurrent_jax.ops.docstrings import COMMON

LAYERS = COMMON | {
    "hidden": """
        hidden: The channels of the layer's input and output.
        heads_axis: The mesh axis along which other devices hold the other heads. None by default;
            `Shards` sets it.
        copies: How many devices along that axis hold each KV head or group. 1 by default; `Shards`
            sets it.
    """,
    "taps": "taps: The width of the convolution, at least 2; 4 by default.",
    "grouped_heads": """
        heads: The number of query heads.
        kv_heads: The number of key and value heads, which divides `heads`.
        dim: The size of a head.
        window: The most positions that a query sees, counting its own. No bound by default.
    """,
    "kv_cache": "k, v: `[pages, page_size, kv_heads, dim]`: the keys and the values.",
    "cache_scales": """
        cache_scales: Whether the weights hold the scales of a `float8_e4m3fn` cache, which stores
            x / scale, saturated at ±448. False by default, for scales of 1. Other caches use none.
    """,
    "delta_attributes": """
        $hidden
        heads: The number of value heads.
        key_dim: The size of a head's query and key.
        value_dim: The size of a head's value.
        key_heads: The number of query and key heads, which divides `heads` and is that by default.
        $taps
        eps: The epsilon of the norm over each head's output; 1e-6 by default.
        negative_eigenvalues: Whether a token writes with a strength of up to 2, and so can reflect
            the state. False by default.
    """,
    "delta_weights": """
        q_proj, k_proj: `[hidden, key_heads × key_dim]`.
        v_proj: `[hidden, heads × value_dim]`.
        q_conv, k_conv: `[key_heads × key_dim, taps]`.
        v_conv: `[heads × value_dim, taps]`.
        beta_proj: `[hidden, heads]`.
        A_log: `[heads]`.
        norm: `[value_dim]`.
        out_proj: `[heads × value_dim, hidden]`.
    """,
    "delta_cache": """
        q_conv, k_conv: `[slots, taps − 1, key_heads × key_dim]`: the convolutions' last inputs.
        v_conv: `[slots, taps − 1, heads × value_dim]`: the same for the values.
        state: `[slots, heads, value_dim, key_dim]`: the recurrent states.
    """,
    "weights": """
        weights: One layer's dictionary of arrays, from `init_weights` or `Pretrained.weights`.
    """,
    "step_arrays": """
        $weights
        x: `[tokens, hidden]`, in bfloat16, float16 or float32: the packed inputs.
        cache: The dictionary of arrays from `init_cache`. Donate it to update it in place.
        plan: From `plan_batch`, with the slots or pages that the cache has. `tokens` is that of its
            capacity.
    """,
    "step": """
        Serves a prefill, decode or mixed batch, and updates the cache.

        A capacity with `tokens_per_request=1` decodes faster. The method has no gradient.
    """,
    "step_result": """
        The output `[tokens, hidden]` in the dtype of `x`, whose padding rows mean nothing; and the
        cache.
    """,
    "verify": """
        Serves a batch with speculative requests, whose states then wait for `commit`.

        The batch's other requests move on at once, as in `step`, so call it once for each step.
    """,
    "mixed": """
        mixed: Whether the batch may also hold requests that are not speculative. True by default.
            False spares a recurrent layer its prefill kernels, and it then gives any such request
            NaN.
    """,
    "verify_result": """
        The output `[tokens, hidden]` in the dtype of `x`, the cache, and a pytree of records for
        `commit`. An attention layer's is empty, since the next step overwrites rejected keys.
    """,
    "chunks": """
        chunks: From `plan_mla_chunks`, with this layer's window, to set the workspace of the
            expanded form or its threshold for decodes. A sparse layer has no such form. By default
            each request takes its faster form, in that planner's default workspace.
    """,
    "cache_options": """
        layers: The size of a leading axis of layers, which `step`, `verify` and `commit` then index
            by `layer`. By default there is no such axis.
        dtype: That of keys, values and conv histories, which should be that of `x`; float32 by
            default. `Attention` and `MLA` also take `float8_e4m3fn`, and an indexer's keys are then
            bfloat16.
        state_dtype: That of a recurrent state; float32 by default.
    """,
    "stacked": "stacked: Whether the arrays have a leading axis of layers. False by default.",
}
