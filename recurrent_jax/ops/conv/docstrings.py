"""The docstring text that the convolution ops share. See `documented`."""

from recurrent_jax.ops.docstrings import COMMON

CONV = COMMON | {
    "formula": """
        A sequence's state is its last `taps − 1` raw inputs. With e the state followed by x, each
        channel gets::

            y[t] = activation(bias + Σⱼ weight[j]·e[t + j])

        `x` and y are rounded to the state's dtype, so a result does not depend on where a sequence
        is split between calls.

        $dtypes
    """,
    "operands": """
        x: `[$rows, channels]`: the inputs.
        weight: `[channels, taps]`, with at least 2 taps and the oldest first.
    """,
    "options": """
        bias: `[channels]`. Zeros by default.
        activation: "silu", or by default None.
    """,
    "pool": """
        pool: `[slots, history, channels]`. The first `taps − 1` rows of a slot are its state,
            oldest first, and further rows are left alone. Donate it to update it in place.
    """,
}
