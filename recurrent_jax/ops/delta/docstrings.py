"""The docstring text that the delta-rule ops share. See `documented`."""

from recurrent_jax.ops.docstrings import COMMON

DELTA = COMMON | {
    "formula": """
        Each head keeps a state S of `[value_dim, key_dim]`. For each token::

            S ← S·diag(exp g)
            S ← S + β·(v − S k̂) k̂ᵀ
            o = scale·S q̂

        By default the operands are raw, and k̂ = k / √(Σk² + 1e-6), q̂ likewise, β = σ(beta) and g
        = −exp(A_log)·softplus(gate + dt_bias).

        $dtypes
    """,
    "operands": """
        q: `[$rows, key_heads, key_dim]`: the queries.
        k: `[$rows, key_heads, key_dim]`, in the dtype of `q`: the keys.
        v: `[$rows, heads, value_dim]`, in the dtype of `q`: the values. Head h uses key head h //
            (heads / key_heads).
        gate: The decay's gate. `[$rows, heads, key_dim]` gives KDA, and `[$rows, heads]` gives
            Gated DeltaNet.
        beta: `[$rows, heads]`: how strongly each token writes.
    """,
    "options": """
        A_log: `[heads]`: the logarithm of the decay rate. Zeros by default.
        dt_bias: `[heads, key_dim]` or `[heads]`, like one token's gate. Zeros by default.
        lower_bound: A number from −5 up to 0, which selects KDA's bounded gate, g =
            lower_bound·σ(exp(A_log)·(gate + dt_bias)). None by default, for the softplus.
        scale: A positive number; 1 / √key_dim by default.
        normalize_qk: True by default. If False, `q` and `k` are taken as q̂ and k̂.
        activate_gate: True by default. If False, `gate` is taken as the log decay g ≤ 0.
        activate_beta: True by default. If False, `beta` is taken as β.
        negative_eigenvalues: Whether β = 2·σ(beta), so that a token can reflect the state. False by
            default.
    """,
    "pool": """
        pool: `[slots, heads, value_dim, key_dim]`: the states. A 16-bit pool rounds them at every
            call. Donate it to update it in place.
    """,
    "paper": """
        References:
            Yang, Kautz and Hatamizadeh, "Gated Delta Networks: Improving Mamba2 with Delta Rule",
            2024. https://arxiv.org/abs/2412.06464

            Kimi Team, "Kimi Linear: An Expressive, Efficient Attention Architecture", 2025, for
            KDA. https://arxiv.org/abs/2510.26692

            Yang et al., "Parallelizing Linear Transformers with the Delta Rule over Sequence
            Length", 2024, for the chunked form. https://arxiv.org/abs/2406.06484
    """,
}
