"""Gated RMSNorm."""

import functools
from typing import Any, Literal

import jax
from jax import Array, lax
from jaxtyping import Float

from pallas_kernels.common.backends import Backward, Implementation, Kernels
from pallas_kernels.common.maths import widened
from pallas_kernels.norm import kernel as kernels
from pallas_kernels.norm.backends import NORM
from recurrent_jax.ops.checks import Shapes, as_array, flag, number, one_of
from recurrent_jax.ops.dims import Dims
from recurrent_jax.ops.dispatch import Backend, Op
from recurrent_jax.ops.docstrings import COMMON
from recurrent_jax.ops.eager import jitted_when_eager
from recurrent_jax.ops.explicit import in_auto_mode
from recurrent_jax.ops.partitioning import may_be_split, watched
from recurrent_jax.plans.docstrings import documented
from recurrent_jax.plans.metadata import integer


@documented(COMMON)
@jitted_when_eager
def gated_rms_norm(
    x: Float[Array, "*rows channels"],
    gate: Float[Array, "*rows channels"],
    weight: Float[Array, " channels"],
    *,
    group_size: int | None = None,
    eps: float = 1e-5,
    activation: Literal["silu", "sigmoid"] = "silu",
    norm_before_gate: bool = False,
    backend: Backend = "auto",
) -> Float[Array, "*rows channels"]:
    """Normalises and gates the last axis, as recurrent layers do. It is differentiable.

    With rms(u) = u / √(mean(u²) + eps) and φ the activation::

        weight ⊙ rms(x ⊙ φ(gate))    by default, as in Mamba-2
        weight ⊙ rms(x) ⊙ φ(gate)    with norm_before_gate, as in Gated DeltaNet and KDA

    $dtypes

    Args:
        x: `[..., channels]`: the inputs.
        gate: `[..., channels]`, with the shape of `x`.
        weight: `[channels]`: the gain.
        group_size: The mean is over runs of this many channels; over all of them by default.
        eps: A number that is not negative; 1e-5 by default.
        activation: φ: "silu" by default, or "sigmoid" as in KDA.
        norm_before_gate: Whether the gate applies after the norm. False by default.
        $backend

    Returns:
        An array with the shape and dtype of `x`.

    Example:
        The norm makes the inputs ±1, and σ(0) halves them.

        >>> x, gate, weight = jnp.array([4.0, -4.0]), jnp.zeros(2), jnp.array([2.0, 6.0])
        >>> y = rj.gated_rms_norm(x, gate, weight, activation="sigmoid", norm_before_gate=True)
        >>> y.round().tolist()
        [1.0, -3.0]

    References:
        Zhang and Sennrich, "Root Mean Square Layer Normalization", 2019.
        https://arxiv.org/abs/1910.07467
    """
    shapes = Shapes(on_mesh=True, backend=backend)
    rank = as_array("x", x, shapes.floats, on_mesh=True).ndim
    dims = " ".join([*(f"axis{i}" for i in range(rank - 1)), "channels"])
    x, gate = shapes.array("x", x, dims), shapes.array("gate", gate, dims)
    weight = shapes.array("weight", weight, "channels")
    channels = shapes["channels"]
    size = channels if group_size is None else integer("group_size", group_size, 1)
    if channels % size:
        raise ValueError(f"group_size must divide the {channels} channels of x, got {size}")
    form = kernels.NormOptions(
        one_of("activation", activation, ("silu", "sigmoid")),
        flag("norm_before_gate", norm_before_gate),
        number("eps", eps),
    )
    if form.eps < 0:
        raise ValueError(f"eps must not be negative, got {eps}")

    def run(x: Array, gate: Array, weight: Array) -> Array:
        if size < channels and may_be_split(x, seen=True):  # The reshape may have to gather.
            names = " ".join(["batch"] * (rank > 1) + dims.split()[1:-1] + ["heads"])
            x, gate = watched("gated_rms_norm", (x, gate), (names, names), groups=channels // size)
        # Each entry of the batch has a cotangent of the weight, so only `vmap` adds entries.
        grouped = (1, *(x.shape[:-1] or (1,)), channels // size, size)
        arrays = x.reshape(grouped), gate.reshape(grouped), weight.reshape(grouped[-2:])
        y: Array = _NORM(backend, *arrays, form=form)
        return y.reshape(x.shape)

    y: Array = in_auto_mode(run, jax.typeof(x).sharding.spec, x, gate, weight)
    return y


def _formula(x: Array, gate: Array, weight: Array, *, form: kernels.NormOptions) -> Array:
    x32, gate, weight = widened((x, gate, weight))
    return kernels.formula(x32, gate, weight, x.shape[-1], form).astype(x.dtype)


def _on_rows(run: Implementation, x: Array, gate: Array, weight: Array, **options: Any) -> Array:
    rows = (lax.collapse(u, 0, -2) for u in (x, gate))
    y: Array = run(*rows, weight, **options)
    return y.reshape(x.shape)


def _vjp_on_rows(run: Implementation, arrays: Any, kept: None, dy: Array, **options: Any) -> Any:
    x, gate, dy = (lax.collapse(u, 1, -2) for u in (*arrays[:2], dy))
    *by_row, d_weight = run((x, gate, arrays[2]), kept, dy, **options)
    return *(d.reshape(arrays[0].shape) for d in by_row), d_weight


def _for_any_rank(kernels: Kernels) -> Kernels:
    backward = kernels.backward and Backward(functools.partial(_vjp_on_rows, kernels.backward.run))
    return kernels._replace(run=functools.partial(_on_rows, kernels.run), backward=backward)


def _dims(x: Array, *_: Array) -> Dims:
    rows = " ".join(["batch", *(f"axis{i}" for i in range(1, x.ndim - 2)), "groups group_size"])
    return Dims((rows, rows, "groups group_size"), rows)


_NORM = Op(
    "gated_rms_norm",
    _formula,
    _formula,
    {name: _for_any_rank(kernels) for name, kernels in NORM.items()},
    derivative=_formula,
    every_mode=True,
    dims=_dims,
    splits_anywhere=True,
)
