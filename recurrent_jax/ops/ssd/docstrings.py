"""The docstring text that the Mamba-2 ops share. See `documented`."""

from recurrent_jax.ops.docstrings import COMMON

SSD = COMMON | {
    "formula": """
        Each head keeps a state S of `[dim, state]`. For each token::

            Δ = clamp(softplus(dt + dt_bias), *dt_limit)
            S ← exp(A·Δ)·S + Δ·x Bᵀ
            y = (S C + D ⊙ x) ⊙ silu(z)

        $dtypes
    """,
    "operands": """
        x: `[$rows, heads, dim]`: the inputs.
        dt: `[$rows, heads]`: the raw step sizes.
        A: `[heads]`: the decay rates, which are negative: a model's −exp(A_log).
        B, C: `[$rows, groups, state]`, in the dtype of `x`: the vectors that write and read the
            state. Head h uses group h // (heads / groups).
    """,
    "options": """
        D: `[heads]` or `[heads, dim]`: the skip connection's weight. By default there is none.
        z: `[$rows, heads, dim]`: the output gate. By default there is none.
        dt_bias: `[heads]`, added to `dt`. Zeros by default.
        dt_softplus: Whether Δ takes the softplus. False by default; models set it.
        dt_limit: The bounds (low, high) of Δ, as Python numbers. (0, ∞) by default.
    """,
    "pool": """
        pool: `[slots, heads, dim, state]`: the states. A 16-bit pool rounds them at every call.
            Donate it to update it in place.
    """,
    "paper": """
        References:
            Dao and Gu, "Transformers are SSMs: Generalized Models and Efficient Algorithms Through
            Structured State Space Duality", 2024. https://arxiv.org/abs/2405.21060
    """,
}
