"""The public QKVR preparation."""

import math
from typing import Any

import jax.numpy as jnp
from jax import Array
from jaxtyping import Float, Int

from pallas_kernels.batch.tokens import Tokens
from pallas_kernels.qkvr.backends import PREPARE
from pallas_kernels.qkvr.inputs import Caches, QKVRInputs, QKVRSizes
from recurrent_jax.ops.attention.api import RelativeFeatures
from recurrent_jax.ops.binding import Layer, Stacks
from recurrent_jax.ops.checks import INTEGERS, Shapes, as_array, flag, number, one_of, positive
from recurrent_jax.ops.dispatch import BACKENDS, Backend, Op
from recurrent_jax.ops.docstrings import COMMON
from recurrent_jax.ops.packed import with_nan
from recurrent_jax.ops.qkvr import formula
from recurrent_jax.ops.qkvr.token_checks import refuse_faults, stop_faults
from recurrent_jax.plans.docstrings import documented
from recurrent_jax.plans.metadata import device_table, device_vector, integer, is_traced
from recurrent_jax.plans.plan import Plan, tokens_of
from recurrent_jax.plans.tokens import TokenMetadata


@documented(COMMON)
def qkvr_prep(
    qkvr: Float[Array, "tokens width"],
    k_weight: Float[Array, "channels taps"],
    v_weight: Float[Array, "channels taps"],
    q_norm: Float[Array, " dim"],
    k_norm: Float[Array, " dim"],
    rel_proj: Float[Array, "features extent"],
    conv_cache: Float[Array, "*layers conv_pages kv_heads conv_page_size conv_dim"],
    k_cache: Float[Array, "*layers pages page_size kv_heads dim"],
    v_cache: Float[Array, "*layers pages page_size kv_heads dim"],
    plan: Plan | TokenMetadata,
    *,
    heads: int,
    logits: bool = True,
    log_scaling: Float[Array, " tokens"] | None = None,
    eps: float = 1e-6,
    k_offset: int = 0,
    v_offset: int | None = None,
    layer: Layer = None,
    backend: Backend = "auto",
) -> tuple[Array, Array | RelativeFeatures, Array, Array, Array]:
    """Turns Inkling's fused projection into the operands of `relative_attention`.

    With norm an RMSNorm over each head, conv a causal convolution, and τ the log scaling::

        q = τ·norm(Q)            k = norm(conv(K) + K)
        rel = τ·R·rel_proj       v = conv(V) + V

    The raw K and V go to the conv cache, for later steps to convolve, and k and v go to theirs.
    Padding rows write nothing. With a `Plan` their q and rel are 0, and with a `TokenMetadata` they
    are computed. The op has no gradient.

    $dtypes

    Args:
        qkvr: `[tokens, width]`: the column groups Q, K, V and R, each by heads. They take `heads` ×
            dim columns, twice kv_heads × dim, and `heads` × features.
        k_weight, v_weight: `[kv_heads × dim, taps]`: the filters. The last tap is the current
            token's.
        q_norm, k_norm: `[dim]`: the gains of the norms.
        rel_proj: `[features, extent]`, in the dtype of `qkvr`. It maps a head's relative features
            to a logit for each distance.
        conv_cache: `[conv_pages, kv_heads, conv_page_size, row]`. K and V take `dim` columns each,
            and the others are left alone. Donate it to update it in place.
        k_cache, v_cache: `[pages, page_size, kv_heads, dim]`. Donate them too.
        plan: From `plan_batch`, with a `page_table` and a `conv_table`; `tokens` and the page sizes
            are those of its capacity. Or vLLM's arrays, as a `TokenMetadata`.
        heads: The number of query heads.
        logits: True by default. If False, rel is the `RelativeFeatures` τ·R and `rel_proj`, never
            multiplied out, which makes a layer's prefill faster.
        log_scaling: `[tokens]`: τ, from `log_scaling_factors`. Ones by default.
        eps: The positive epsilon of the norms; 1e-6 by default.
        k_offset, v_offset: The first columns of K and V in the conv cache; 0 and dim by default.
        $layer
        $backend

    Returns:
        q `[tokens, heads, dim]` and rel `[tokens, heads, extent]`, in the dtype of `qkvr`; and then
        `conv_cache`, `k_cache` and `v_cache`.

    Example:
        One token has Q = K = 1, V = 3 and R = 5. Its filter's last tap is 1, so v = 3 + 3.

        >>> paging = {"pages": 1, "page_size": 2, "pages_per_request": 1}
        >>> paging |= {f"conv_{name}": size for name, size in paging.items()}
        >>> capacity = rj.Capacity(tokens=1, requests=1, conv_width=2, **paging)
        >>> tables = {"page_table": [[0]], "conv_table": [[0]]}
        >>> plan = rj.plan_batch([1], computed=[0], **tables, capacity=capacity)
        >>> qkvr, taps, gain = jnp.array([[1.0, 1, 3, 5]]), jnp.ones((1, 2)), jnp.ones(1)
        >>> weights = taps, taps, gain, gain, jnp.array([[1.0, 2.0]])
        >>> caches = jnp.zeros((1, 1, 2, 2)), jnp.zeros((1, 2, 1, 1)), jnp.zeros((1, 2, 1, 1))
        >>> q, rel, *caches = rj.qkvr_prep(qkvr, *weights, *caches, plan, heads=1)
        >>> rel.tolist(), rj.relative_attention(q, rel, *caches[1:], plan).item()
        ([[[5.0, 10.0]]], 6.0)
    """
    shapes = Shapes()
    tokens = _tokens(shapes, plan)
    x = shapes.array("qkvr", qkvr, "tokens width", empty="tokens")
    stacks = Stacks(shapes, layer)
    conv = stacks.merge("conv_cache", conv_cache, "conv_pages kv_heads conv_page_size conv_dim")
    k, v = (
        stacks.merge(name, cache, "pages page_size kv_heads dim")
        for name, cache in (("k_cache", k_cache), ("v_cache", v_cache))
    )
    shapes.fix("channels", shapes["kv_heads"] * shapes["dim"], "k_cache's kv_heads × dim")
    projection = shapes.array("rel_proj", rel_proj, "features extent", [x.dtype])
    inputs = QKVRInputs(
        x,
        shapes.array("k_weight", k_weight, "channels taps"),
        shapes.array("v_weight", v_weight, "channels taps"),
        shapes.array("q_norm", q_norm, "dim"),
        shapes.array("k_norm", k_norm, "dim"),
        projection if flag("logits", logits) else None,
        shapes.optional("log_scaling", log_scaling, "tokens", empty="tokens"),
        stacks.index(),
    )
    if isinstance(plan, Plan):
        _check_capacity(shapes, plan)
    sizes = _sizes(shapes, heads, eps, k_offset, v_offset, stacks.layers)
    caches = Caches(
        conv.reshape(-1, shapes["conv_dim"]), *(c.reshape(-1, *c.shape[2:]) for c in (k, v))
    )
    for name, cache in zip(("conv_cache", "k_cache"), caches, strict=False):
        integer(f"the number of rows in {name}", len(cache), 1, 2**31 - 1)

    rows = (sizes.tokens, sizes.heads)
    q_shape, rel_shape = (*rows, sizes.dim), (*rows, shapes["extent" if logits else "features"])
    if sizes.tokens:
        stopped = None
        if isinstance(plan, TokenMetadata) and is_traced(plan):
            tokens, stopped = stop_faults(tokens, sizes)
        elif isinstance(plan, TokenMetadata):
            refuse_faults(plan, sizes)
        q, rel, caches = _PREPARE(backend, inputs, tokens, caches, sizes=sizes)
        q = with_nan(q.reshape(q_shape), stopped)
    else:
        one_of("backend", backend, BACKENDS)
        q = rel = jnp.zeros(0, x.dtype)
    return (
        q.reshape(q_shape),
        rel.reshape(rel_shape) if logits else RelativeFeatures(rel.reshape(rel_shape), projection),
        caches.conv.reshape(conv_cache.shape),
        caches.k.reshape(k_cache.shape),
        caches.v.reshape(v_cache.shape),
    )


def log_scaling_factors(
    positions: Int[Array, "*shape"], *, alpha: float, floor: float
) -> Float[Array, "*shape"]:
    """Computes τ = 1 + alpha·ln(max(1, (position + 1) / floor)), for `qkvr_prep`.

    Inkling multiplies its queries and relative logits by τ, to sharpen attention in long contexts.

    Args:
        positions: Integers of any shape, such as `plan.positions`, which is `[tokens]`.
        alpha: A finite number: how fast τ grows.
        floor: A positive number: the length up to which τ is 1.

    Returns:
        τ in float32, with the shape of `positions`.
    """
    if not math.isfinite(alpha := number("alpha", alpha)):
        raise ValueError(f"alpha must be finite, got {alpha}")
    length = as_array("positions", positions, INTEGERS).astype(jnp.float32) + 1
    return 1 + alpha * jnp.log(jnp.maximum(length / positive("floor", floor), 1))


def _tokens(shapes: Shapes, plan: Any) -> Tokens:
    """Returns the per-token metadata as backends read it, and records its sizes in `shapes`."""
    if isinstance(plan, Plan):
        for dim in ("tokens", "page_size", "conv_page_size"):
            shapes.fix(dim, getattr(plan.capacity, dim), f"plan.capacity.{dim}")
        return tokens_of(plan)
    if not isinstance(plan, TokenMetadata):
        raise TypeError(f"plan must be a Plan or a TokenMetadata, got {type(plan).__name__}")
    size = len(device_vector("plan.positions", plan.positions))
    shapes.fix("tokens", size, "plan.positions")
    names = plan._fields[:-1]
    fields = [device_vector(f"plan.{n}", getattr(plan, n), size, "as positions") for n in names]
    table = device_table("plan.conv_table", plan.conv_table, empty=size == 0)
    return Tokens((*fields, table.ravel()), (0,) * len(plan), *table.shape)


def _check_capacity(shapes: Shapes, plan: Plan) -> None:
    for name, unit in (("conv_cache", "conv_pages"), ("k_cache", "pages")):
        if shapes[unit] < (needed := getattr(plan.capacity, unit)):
            raise ValueError(
                f"{name} has {shapes[unit]} pages, but plan.capacity.{unit} is {needed}"
            )
    if shapes["taps"] > (checked := plan.capacity.conv_width or 0):
        raise ValueError(
            f"k_weight has {shapes['taps']} taps, but plan.capacity.conv_width is {checked}"
        )


def _sizes(
    shapes: Shapes, heads: int, eps: float, k_offset: int, v_offset: int | None, layers: int
) -> QKVRSizes:
    heads, kv_heads, dim = integer("heads", heads, 1), shapes["kv_heads"], shapes["dim"]
    width = (heads + 2 * kv_heads) * dim + heads * shapes["features"]
    if shapes["width"] != width:
        raise ValueError(
            f"qkvr has {shapes['width']} columns, but {heads} heads and {kv_heads} KV heads of "
            f"{dim}, with {shapes['features']} relative features a head, take {width}"
        )
    integer("tokens × heads", shapes["tokens"] * heads, 0, 2**30)
    offsets = {"k_offset": k_offset, "v_offset": dim if v_offset is None else v_offset}
    for name, offset in offsets.items():
        offsets[name] = offset = integer(name, offset, 0)
        if offset + dim > shapes["conv_dim"]:
            raise ValueError(
                f"{name} is {offset}, so its {dim} columns leave conv_cache's row of "
                f"{shapes['conv_dim']}"
            )
    if abs(offsets["k_offset"] - offsets["v_offset"]) < dim:
        raise ValueError(
            f"the K and V columns of conv_cache overlap: k_offset is {offsets['k_offset']} and "
            f"v_offset is {offsets['v_offset']}, and each takes {dim}"
        )
    return QKVRSizes(
        **{name: shapes[name] for name in ("tokens", "features", "taps")},
        **{name: shapes[name] for name in ("conv_page_size", "conv_pages")},
        **offsets,
        heads=heads,
        kv_heads=kv_heads,
        dim=dim,
        eps=positive("eps", eps),
        slots=shapes["pages"] * shapes["page_size"],
        layers=layers,
    )


_PREPARE = Op(
    "qkvr_prep", formula.prepare, formula.prepare, PREPARE, derivative="layers.Inkling.dense"
)
