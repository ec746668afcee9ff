"""The docstring text that the MLA ops share. See `documented`."""

from recurrent_jax.ops.attention.docstrings import ATTENTION

MLA = ATTENTION | {
    "about": """
        Multi-head latent attention (MLA) caches one row for each token, a latent and then a rotary
        key, which all heads share. An up-projection turns the latent into each head's key and
        value. Norms and RoPE are the caller's. The op has no gradient.

        $dtypes
    """,
    "projected": """
        q: `[tokens, heads, nope_dim + rope_dim]`, in the dtype of `up_projection` or in
            `float8_e4m3fn`: the queries, with their rotary channels last.
        up_projection: `[rank, heads, nope_dim + v_dim]`. A head's first `nope_dim` columns make its
            key from a latent, and the rest its value.
    """,
    "projected_result": "`[tokens, heads, v_dim]`, in the dtype of `up_projection`.",
    "absorbed": """
        q: `[tokens, heads, rank + rope_dim]`: queries that the caller has multiplied by the key
            half of the up-projection, with their rotary channels last.
    """,
    "cache": """
        cache: `[pages, page_size, row]`, floating or `float8_e4m3fn`, with `row ≥ rank + rope_dim`.
            It must already hold the new tokens, from `write_latent_cache`. Holes in the page table
            are not attended.
    """,
    "selection": """
        cache: `[pages, page_stride, row]` or `[rows, row]`, floating or `float8_e4m3fn`, with
            `row ≥ rank + rope_dim`. A stack of layers needs the first form.
        rows: Integers `[tokens, k]`, from `sparse_mla_rows`: the cache rows that each token
            attends. A row counts as often as it is listed, and a negative one is skipped. One past
            the cache is refused, or skipped if it is traced.
        counts: Integers `[tokens]`: how many of each token's first entries to read; all by default.
            A negative count, as of a request that has overflowed, gives NaN.
    """,
    "rank": """
        rank: The size of a latent.
        scale: The positive factor on the scores. It has no default, since it is that of the model's
            heads, such as 1 / √(nope_dim + rope_dim).
    """,
    "rope_dim": "rope_dim: The size of the rotary key; 0 for a model without one.",
    "scale": """
        scale: A positive number that multiplies the scores; 1 / √(nope_dim + rope_dim) by default.
    """,
    "cache_scale": """
        cache_scale: A positive scalar, which may be traced. A `float8_e4m3fn` cache needs it, the
            same in every call, and holds x / cache_scale, saturated at ±448. None by default, for
            other caches.
    """,
    "page_stride": """
        page_stride: The size of the cache's second axis, if other data follows each page's tokens.
            The plan's `page_size` by default.
    """,
    "paged_result": "It is zero for padding rows, and NaN for a request that has overflowed.",
    "paper": """
        References:
            DeepSeek-AI, "DeepSeek-V2: A Strong, Economical, and Efficient Mixture-of-Experts
            Language Model", 2024. https://arxiv.org/abs/2405.04434
    """,
    "sparse_paper": """
        References:
            DeepSeek-AI, "DeepSeek-V3.2: Pushing the Frontier of Open Large Language Models", 2025.
            https://arxiv.org/abs/2512.02556
    """,
}
