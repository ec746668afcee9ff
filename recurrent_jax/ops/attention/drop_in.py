"""Attention with the arguments of `jax.nn.dot_product_attention`, and with those of Flax."""

import functools
import math
from typing import Any, Literal

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import DTypeLike
from jaxtyping import Bool, Float, Int

from pallas_kernels.attention.inputs import AttentionInputs, Mask, ScoreTerms
from pallas_kernels.common.indexing import iota
from pallas_kernels.common.maths import widened
from recurrent_jax.ops.attention import dense
from recurrent_jax.ops.attention.api import Result, dense_op
from recurrent_jax.ops.attention.docstrings import ATTENTION
from recurrent_jax.ops.checks import (
    FLOATS,
    INTEGERS,
    Shapes,
    broadcasts_to,
    check_array,
    flag,
    number,
    one_of,
)
from recurrent_jax.ops.dispatch import Backend
from recurrent_jax.ops.eager import jitted_when_eager
from recurrent_jax.ops.explicit import in_auto_mode
from recurrent_jax.ops.transforms import usual_promotion
from recurrent_jax.plans.docstrings import documented
from recurrent_jax.plans.metadata import MAX_POSITION, integer, is_traced

_HIDDEN_LOGIT = -0.7 * float(jnp.finfo(jnp.float32).max)  # What `jax.nn` gives a masked score.
_OP = dense_op("dot_product_attention")


@documented(ATTENTION)
@jitted_when_eager
def dot_product_attention(
    query: Float[Array, "*batch time heads dim"],
    key: Float[Array, "*batch key_time kv_heads dim"],
    value: Float[Array, "*batch key_time kv_heads v_dim"],
    bias: Float[Array, "*#batch #heads #time #key_time"] | None = None,
    mask: Bool[Array, "*#batch #heads #time #key_time"] | None = None,
    *,
    scale: float | None = None,
    is_causal: bool = False,
    query_seq_lengths: Int[Array, " batch"] | None = None,
    key_value_seq_lengths: Int[Array, " batch"] | None = None,
    local_window_size: int | tuple[int, int] | None = None,
    implementation: Literal["xla", "cudnn"] | None = None,
    return_residual: bool = False,
    dropout_rate: float = 0.0,
    backend: Backend = "auto",
) -> Result:
    """Computes `jax.nn.dot_product_attention` on this library's kernels. It is differentiable.

    As there, queries and keys are both counted from 0, and a query that sees no key takes the mean
    of all the values. The Hopper kernel takes no bias, mask or key lengths, and no causal mask or
    window unless there are as many keys as queries. Such calls run on `pallas`.

    Args:
        query: `[batch, time, heads, dim]`, in bfloat16, float16 or float32. It may lack the batch.
        key: `[batch, key_time, kv_heads, dim]`, in the dtype of `query`.
        value: `[batch, key_time, kv_heads, v_dim]`, in the dtype of `query`.
        bias: It is added to the scaled scores, and broadcasts to `[batch, heads, time, key_time]`.
            None by default.
        mask: Booleans that broadcast to `[batch, heads, time, key_time]`: the keys that each query
            may see. All by default.
        scale: The factor on the scores; 1 / √dim by default.
        is_causal: Whether query i sees only the keys up to i. False by default.
        query_seq_lengths: Integers `[batch]`. Later queries give zeros. All count by default.
        key_value_seq_lengths: Integers `[batch]`. Later keys are hidden. All count by default.
        local_window_size: How many keys a query sees before and after its own, as a pair or as one
            number for both. No bound by default.
        implementation: It is accepted so that calls carry over, and `backend` decides. None by
            default.
        return_residual: Whether to return the log-sum-exp as well. False by default.
        $no_dropout
        $backend

    Returns:
        `[batch, time, heads, v_dim]` in the dtype of `query`. With `return_residual`, a pair of
        that and the log-sum-exp `[batch, time, heads]`, in the same dtype and with no gradient.

    $paper
    """
    one_of("implementation", implementation, (None, "xla", "cudnn"))
    dense.refuse_dropout(dropout_rate)
    absent = (0,) * (4 - getattr(query, "ndim", 4))  # Leading axes that the results lack too.
    query, key, value = (
        x[(None,) * (4 - x.ndim)] if getattr(x, "ndim", 4) < 4 else x for x in (query, key, value)
    )
    shapes = Shapes(on_mesh=True, backend=backend)
    q = shapes.array("query", query, "batch time heads qk_dim")
    k = shapes.array("key", key, "batch key_time kv_heads qk_dim", [q.dtype])
    v = shapes.array("value", value, "batch key_time kv_heads v_dim", [q.dtype])
    shapes.divides("kv_heads", "heads")
    bias = _checked_term(shapes, "bias", bias, (*FLOATS, *INTEGERS, *map(jnp.dtype, (bool, float))))
    mask = _checked_term(shapes, "mask", mask, [jnp.dtype(bool)])
    lengths = [
        None if x is None else shapes.array(name, jnp.asarray(x), "batch", INTEGERS)
        for name, x in (
            ("query_seq_lengths", query_seq_lengths),
            ("key_value_seq_lengths", key_value_seq_lengths),
        )
    ]
    band = _band(flag("is_causal", is_causal), local_window_size)
    # The kernels need a scale that is static and positive. Any other goes into the queries.
    dtype, scale = q.dtype, shapes["qk_dim"] ** -0.5 if scale is None else scale
    if is_traced(scale):
        q, k, v = widened((q, k, v))
        q, scale = q * jnp.asarray(scale, q.dtype), 1
    elif (scale := number("scale", scale)) <= 0:
        q, scale = (-q, -scale) if scale else (0 * q, 1)
    options: dict[str, Any] = {"band": band, "scale": float(scale), "backend": backend}
    run = functools.partial(_attend, **options, with_lse=flag("return_residual", return_residual))
    spec = jax.typeof(q).sharding.spec
    results = in_auto_mode(run, (spec, jax.P(*spec[:3])), q, k, v, bias, mask, *lengths)
    results = jax.tree.map(lambda x: x[absent].astype(dtype), results)
    return results if return_residual else results[0]


@documented(ATTENTION)
def flax_attention(
    query: Float[Array, "*batch time heads dim"],
    key: Float[Array, "*batch key_time kv_heads dim"],
    value: Float[Array, "*batch key_time kv_heads v_dim"],
    bias: Float[Array, "*#batch #heads #time #key_time"] | None = None,
    mask: Array | None = None,
    *,
    is_causal: bool = False,
    dtype: DTypeLike | None = None,
    dropout_rate: float = 0.0,
    deterministic: bool = False,
    dropout_rng: Array | None = None,
    broadcast_dropout: bool = True,
    precision: Any = None,
    module: Any = None,
    qk_attn_weights_einsum: Any = None,
    attn_weights_value_einsum: Any = None,
    backend: Backend = "auto",
) -> Float[Array, "*batch time heads v_dim"]:
    """Is an `attention_fn` for the multi-head attention modules of Flax Linen and NNX.

    Args:
        query: `[..., time, heads, dim]`.
        key: `[..., key_time, kv_heads, dim]`.
        value: `[..., key_time, kv_heads, v_dim]`.
        bias: It broadcasts to `[..., heads, time, key_time]`. None by default.
        mask: It broadcasts likewise, and hides the keys where it is 0. None by default.
        is_causal: Whether query i sees only the keys up to i. False by default.
        dtype: That of the computation; by default, the widest of the three arrays'.
        dropout_rate, deterministic: Dropout is not implemented, so a rate above 0, the default, is
            refused unless the call is deterministic.
        dropout_rng, broadcast_dropout: Unused, as there is no dropout. The defaults are Flax's.
        precision: Unused, since products always have the dtype's full precision. None by default.
        module, qk_attn_weights_einsum, attn_weights_value_einsum: They must be None, the default,
            since the kernels never hold the attention weights.
        $backend

    Returns:
        `[..., time, heads, v_dim]`, in that dtype.
    """
    dense.refuse_dropout(0 if deterministic else dropout_rate)
    if not (module is qk_attn_weights_einsum is attn_weights_value_einsum is None):
        raise NotImplementedError(
            "sow_weights and custom einsums need the attention weights, which are never held"
        )
    dtype, leading = dtype or jnp.result_type(query, key, value), query.shape[:-3]

    def merged(name: str, x: Array | None) -> Any:
        """Gives an array one batch axis, which stays 1 if it is shared."""
        if x is None or math.prod(x.shape[:-3]) == 1:
            return None if x is None else x.reshape(1, *x.shape[-3:])
        _check_broadcasts(name, x.shape, (*leading, *x.shape[-3:]))
        return jnp.broadcast_to(x, (*leading, *x.shape[-3:])).reshape(-1, *x.shape[-3:])

    out = dot_product_attention(
        merged("query", query.astype(dtype)),
        merged("key", key.astype(dtype)),
        merged("value", value.astype(dtype)),
        merged("bias", bias),
        merged("mask", None if mask is None else mask.astype(bool)),
        is_causal=is_causal,
        backend=backend,
    )
    return jnp.reshape(out, (*leading, *out.shape[1:]))


def _checked_term(shapes: Shapes, name: str, term: Any, dtypes: Any) -> Array | None:
    if term is None:
        return None
    term = jnp.asarray(term) if isinstance(term, int | float) else term
    check_array(name, term, dtypes)
    whole = tuple(shapes[dim] for dim in ("batch", "heads", "time", "key_time"))
    _check_broadcasts(name, term.shape, whole)
    return lax.broadcast_to_rank(term, len(whole))


def _check_broadcasts(name: str, shape: tuple[int, ...], whole: tuple[int, ...]) -> None:
    if not broadcasts_to(shape, whole):
        raise ValueError(
            f"{name} must broadcast to [batch, heads, time, key_time] = {whole}; got {shape}"
        )


def _band(is_causal: bool, window: Any) -> Mask:
    """Returns the keys that a query sees by position, with both counted from 0."""
    if window is None:
        return Mask.of(is_causal, None)
    pair = window if isinstance(window, tuple | list) else (window, window)
    if len(pair) != 2:
        raise ValueError(f"local_window_size must be a number or a pair, got {window!r}")
    behind, ahead = (min(integer("local_window_size", x, -MAX_POSITION), 2**29) for x in pair)
    return Mask(behind, min(ahead, 0) if is_causal else ahead)


def _attend(
    q: Array,
    k: Array,
    v: Array,
    bias: Array | None,
    mask: Array | None,
    query_lengths: Array | None,
    key_lengths: Array | None,
    *,
    band: Mask,
    scale: float,
    with_lse: bool,
    backend: Backend,
) -> tuple[Array, Array | None]:
    with usual_promotion():
        query, key = iota(q.shape[1])[:, None], iota(k.shape[1])
        in_band, masks = band.sees(query, key)[None, None], [mask]
        bounds = [x for x in (band.behind, band.ahead) if x is not None]
        # The kernels align the last query with the last key, and always show a query its own.
        if bounds and (len(query) != len(key) or min(bounds) < 0):
            band, masks = Mask(behind=None, ahead=None), [mask, in_band]
        if key_lengths is not None:
            masks.append(key < key_lengths[:, None, None, None])
        if bias is not None and (bias.dtype not in FLOATS or q.dtype not in FLOATS):
            bias = bias.astype(widened(q).dtype)
        terms = _terms(bias, [x for x in masks if x is not None], in_band)
        inputs = AttentionInputs(q, k, v, terms=terms)
        options = {"mask": band, "scale": scale, "with_lse": with_lse or terms is not None}
        out, lse = _OP(backend, inputs, None, **options)
        if lse is not None:
            lse = lax.stop_gradient(
                lse + (terms.shift[..., 0] if terms and bias is not None else 0)
            )
            lse = lse.swapaxes(1, 2)
        if terms:
            mean = widened(v).mean(axis=1, keepdims=True).astype(v.dtype)
            mean = jnp.repeat(mean, q.shape[2] // v.shape[2], axis=2)
            out = jnp.where((lse == -jnp.inf)[..., None], mean, out)
        if query_lengths is not None:
            is_real = query < query_lengths[:, None, None]
            out = jnp.where(is_real[..., None], out, 0)
            lse = None if lse is None else jnp.where(is_real, lse, -jnp.inf)
        return out, jnp.maximum(lse, _HIDDEN_LOGIT).astype(q.dtype) if with_lse else None


def _terms(bias: Array | None, masks: list[Array], in_band: Array) -> ScoreTerms | None:
    allowed = functools.reduce(jnp.logical_and, masks).astype(jnp.int8) if masks else None
    if bias is None:
        return None if allowed is None else ScoreTerms(None, None, allowed)
    seen = jnp.where(functools.reduce(jnp.logical_and, masks, in_band), widened(bias), -jnp.inf)
    largest = lax.stop_gradient(seen).max(axis=-1, keepdims=True)
    return ScoreTerms(bias, jnp.where(jnp.isfinite(largest), largest, 0), allowed)
