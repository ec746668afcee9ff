"""Gated RMSNorm."""

from typing import Literal

from jax import Array
from jaxtyping import Float

from pallas_kernels import norm as kernels
from recurrent_jax.ops.checks import FLOATS, Shapes, as_array, flag, number, one_of
from recurrent_jax.ops.dispatch import Backend, Op
from recurrent_jax.ops.packed import float32
from recurrent_jax.plans.metadata import integer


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
    """weight ⊙ rms(x ⊙ φ(gate)), or weight ⊙ rms(x) ⊙ φ(gate), with rms(u) = u / √(mean(u²) + eps).

    The defaults give Mamba-2's form. Gated DeltaNet sets `norm_before_gate`, and KDA also sets
    `activation="sigmoid"`. The result has the dtype of `x`.

    Args:
        group_size: The mean is over runs of this many channels; over all of them by default.
        activation: φ.
        norm_before_gate: Whether the gate applies after the norm.
    """
    shapes = Shapes()
    rank = as_array("x", x, FLOATS).ndim
    dims = " ".join([*(f"axis{i}" for i in range(rank - 1)), "channels"])
    x, gate = shapes.array("x", x, dims), shapes.array("gate", gate, dims)
    weight = shapes.array("weight", weight, "channels")
    channels = shapes["channels"]
    size = channels if group_size is None else integer("group_size", group_size, 1)
    if channels % size:
        raise ValueError(f"group_size must divide the {channels} channels of x, got {size}")
    form = kernels.Form(
        one_of("activation", activation, ("silu", "sigmoid")),
        flag("norm_before_gate", norm_before_gate),
        number("eps", eps),
    )
    if form.eps < 0:
        raise ValueError(f"eps must not be negative, got {eps}")
    groups = (channels // size, size)
    rows = x.reshape(-1, *groups), gate.reshape(-1, *groups)
    y: Array = _NORM(backend, *rows, weight.reshape(groups), form=form)
    return y.reshape(x.shape)


def _formula(x: Array, gate: Array, weight: Array, *, form: kernels.Form) -> Array:
    x32, gate, weight = float32((x, gate, weight))
    return kernels.formula(x32, gate, weight, x.shape[-1], form).astype(x.dtype)


def _limits(x: Array, *_: Array) -> str | None:
    if x.shape[-1] > kernels.MAX_GROUP:
        return f"a group has {x.shape[-1]} channels, and the kernel takes {kernels.MAX_GROUP}"
    return None


_NORM = Op(
    "gated_rms_norm",
    {"reference": _formula, "xla": _formula, "pallas": kernels.gated_rms_norm},
    limits=_limits,
    derivative=_formula,
    map_batch=lambda fn, x, gate, weight: (fn(x), fn(gate), weight),
)
