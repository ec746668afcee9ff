"""The docstring text that the attention ops share. See `documented`."""

from recurrent_jax.ops.docstrings import COMMON

ATTENTION = COMMON | {
    "formula": """
        It computes softmax(scale·q·kᵀ)·v over the keys that each query sees. A sequence's queries
        take the last of its keys' positions. With d = query position − key position, a key is seen
        when 0 ≤ d < window, or, if not `causal`, when `|d|` < window. A query that sees no key
        gives 0, and a log-sum-exp (LSE) of −∞, or of its sink if it has one.

        $dtypes
    """,
    "window": """
        window: The most positions that a query sees, counting its own. No bound by default.
    """,
    "options": """
        causal: Whether later keys are hidden. True by default.
        $window
        scale: A positive number that multiplies the scores; 1 / √qk_dim by default.
        sinks: `[heads]`, in bfloat16, float16 or float32: one more logit in each softmax of a head,
            which takes weight and has no value. It is neither scaled nor capped, and is in the LSE.
            −∞ is no sink. None by default.
        soft_cap: A positive, finite number c, which turns each scaled score s into c·tanh(s / c)
            before the mask. No cap by default.
    """,
    "no_dropout": """
        dropout_rate: It must be 0, the default. It is here so that Flax Linen, which leaves out the
            keywords that a function lacks, cannot drop its dropout unnoticed.
    """,
    "return_lse": """
        return_lse: Whether to return the LSE, ln Σ exp(score), as well. False by default.
    """,
    "scales": """
        k_scale, v_scale: Positive scalars, which may be traced. `float8_e4m3fn` caches need them,
            the same in every call, and hold x / scale, saturated at ±448. None by default, for
            other caches.
    """,
    "paper": """
        References:
            Dao, "FlashAttention-2: Faster Attention with Better Parallelism and Work Partitioning",
            2023. https://arxiv.org/abs/2307.08691
    """,
    "paged_paper": """
        $paper

            Kwon et al., "Efficient Memory Management for Large Language Model Serving with
            PagedAttention", 2023. https://arxiv.org/abs/2309.06180
    """,
}
