"""The public Mamba-2 ops."""

import math

from jax import Array
from jaxtyping import Float

from pallas_kernels.hopper.choices import lazily, ssd_is_faster
from pallas_kernels.ssd.backward.gradients import gradients
from pallas_kernels.ssd.inputs import MAX_STATE, Inputs, StepSize
from pallas_kernels.ssd.prefill import prefill
from pallas_kernels.ssd.step import load_token
from recurrent_jax.ops.binding import Binding, Layer
from recurrent_jax.ops.checks import Shapes, flag, number
from recurrent_jax.ops.dispatch import Backend, Hopper
from recurrent_jax.ops.recurrence.commit import Records
from recurrent_jax.ops.recurrence.family import Family
from recurrent_jax.ops.sequence import AxisName
from recurrent_jax.ops.ssd import formulas
from recurrent_jax.ops.transforms import Backward
from recurrent_jax.plans.plan import Plan

_NO_LIMIT = (0.0, math.inf)


def ssd(
    x: Float[Array, "batch time heads dim"],
    dt: Float[Array, "batch time heads"],
    A: Float[Array, " heads"],
    B: Float[Array, "batch time groups state"],
    C: Float[Array, "batch time groups state"],
    *,
    D: Float[Array, " heads"] | Float[Array, "heads dim"] | None = None,
    z: Float[Array, "batch time heads dim"] | None = None,
    dt_bias: Float[Array, " heads"] | None = None,
    dt_softplus: bool = False,
    dt_limit: tuple[float, float] = _NO_LIMIT,
    initial_state: Float[Array, "batch heads dim state"] | None = None,
    sequence_axis: AxisName | None = None,
    backend: Backend = "auto",
) -> tuple[Float[Array, "batch time heads dim"], Float[Array, "batch heads dim state"]]:
    """The Mamba-2 recurrence. For each token and head::

        Δ = clamp(softplus(dt + dt_bias), *dt_limit)
        S ← exp(A·Δ)·S + Δ·x Bᵀ
        y = (S C + D ⊙ x) ⊙ silu(z)

    Args:
        A: The decay rate, which is negative: −exp(A_log).
        B, C: In the dtype of `x`. Head h uses group h // (heads / groups).
        dt_softplus: Whether to apply the softplus. Models do.
        initial_state: Zeros by default.
        sequence_axis: Inside `jax.shard_map`, the mesh axis over which time is cut. The initial
            and final states are the whole sequence's, the same on every device.

    Returns:
        y in the dtype of `x`, and the final state in that of `initial_state`, or else float32.
    """
    shapes = Shapes()
    inputs = _checked(shapes, "batch time", Inputs(x, dt, A, B, C, D, z, dt_bias))
    rule = _step_size(dt_softplus, dt_limit)
    return _FAMILY.dense(backend, shapes, inputs, initial_state, rule, sequence_axis)


def packed_ssd(
    x: Float[Array, "tokens heads dim"],
    dt: Float[Array, "tokens heads"],
    A: Float[Array, " heads"],
    B: Float[Array, "tokens groups state"],
    C: Float[Array, "tokens groups state"],
    plan: Plan,
    *,
    D: Float[Array, " heads"] | Float[Array, "heads dim"] | None = None,
    z: Float[Array, "tokens heads dim"] | None = None,
    dt_bias: Float[Array, " heads"] | None = None,
    dt_softplus: bool = False,
    dt_limit: tuple[float, float] = _NO_LIMIT,
    initial_state: Float[Array, "requests heads dim state"] | None = None,
    backend: Backend = "auto",
) -> tuple[Float[Array, "tokens heads dim"], Float[Array, "requests heads dim state"]]:
    """`ssd` within each packed request, with no pool. It is differentiable.

    Only the plan's lengths are read.

    Args:
        initial_state: One for each request of the capacity; zeros by default.

    Returns:
        y, which is zero for padding rows, and the final states. An empty request keeps its own.
    """
    binding = Binding(plan)
    inputs = _checked(binding.shapes, "tokens", Inputs(x, dt, A, B, C, D, z, dt_bias))
    return _FAMILY.packed(
        backend, binding, inputs, initial_state, _step_size(dt_softplus, dt_limit)
    )


def ssd_prefill(
    x: Float[Array, "tokens heads dim"],
    dt: Float[Array, "tokens heads"],
    A: Float[Array, " heads"],
    B: Float[Array, "tokens groups state"],
    C: Float[Array, "tokens groups state"],
    pool: Float[Array, "*layers slots heads dim state"],
    plan: Plan,
    *,
    D: Float[Array, " heads"] | Float[Array, "heads dim"] | None = None,
    z: Float[Array, "tokens heads dim"] | None = None,
    dt_bias: Float[Array, " heads"] | None = None,
    dt_softplus: bool = False,
    dt_limit: tuple[float, float] = _NO_LIMIT,
    layer: Layer = None,
    backend: Backend = "auto",
) -> tuple[Float[Array, "tokens heads dim"], Float[Array, "*layers slots heads dim state"]]:
    """`ssd` over packed requests of any lengths, with their states in a pool.

    It also saves the plan's checkpoints.

    Args:
        pool: float32 or 16-bit states. Donate it to update it in place.
        layer: Which pool to use, if `pool` is a stack of them.

    Returns:
        y, which is zero for padding rows and null slots, and the pool.
    """
    binding = Binding(plan, layer)
    inputs = _checked(binding.shapes, "tokens", Inputs(x, dt, A, B, C, D, z, dt_bias))
    return _FAMILY.prefill(backend, binding, inputs, pool, _step_size(dt_softplus, dt_limit))


def ssd_decode(
    x: Float[Array, "tokens heads dim"],
    dt: Float[Array, "tokens heads"],
    A: Float[Array, " heads"],
    B: Float[Array, "tokens groups state"],
    C: Float[Array, "tokens groups state"],
    pool: Float[Array, "*layers slots heads dim state"],
    plan: Plan,
    *,
    D: Float[Array, " heads"] | Float[Array, "heads dim"] | None = None,
    z: Float[Array, "tokens heads dim"] | None = None,
    dt_bias: Float[Array, " heads"] | None = None,
    dt_softplus: bool = False,
    dt_limit: tuple[float, float] = _NO_LIMIT,
    layer: Layer = None,
    backend: Backend = "auto",
) -> tuple[Float[Array, "tokens heads dim"], Float[Array, "*layers slots heads dim state"]]:
    """`ssd_prefill`, faster, for a plan whose capacity has `tokens_per_request=1`."""
    binding = Binding(plan, layer, decode=True)
    inputs = _checked(binding.shapes, "tokens", Inputs(x, dt, A, B, C, D, z, dt_bias))
    return _FAMILY.decode(backend, binding, inputs, pool, _step_size(dt_softplus, dt_limit))


def ssd_verify(
    x: Float[Array, "tokens heads dim"],
    dt: Float[Array, "tokens heads"],
    A: Float[Array, " heads"],
    B: Float[Array, "tokens groups state"],
    C: Float[Array, "tokens groups state"],
    pool: Float[Array, "*layers slots heads dim state"],
    plan: Plan,
    *,
    D: Float[Array, " heads"] | Float[Array, "heads dim"] | None = None,
    z: Float[Array, "tokens heads dim"] | None = None,
    dt_bias: Float[Array, " heads"] | None = None,
    dt_softplus: bool = False,
    dt_limit: tuple[float, float] = _NO_LIMIT,
    layer: Layer = None,
    backend: Backend = "auto",
) -> tuple[Float[Array, "tokens heads dim"], Records]:
    """`ssd_prefill` for the plan's speculative requests, with nothing written.

    Returns:
        y, which is zero for other requests, and the records for `recoverssm_commit`.
    """
    binding = Binding(plan, layer, speculative=True)
    inputs = _checked(binding.shapes, "tokens", Inputs(x, dt, A, B, C, D, z, dt_bias))
    return _FAMILY.verify(backend, binding, inputs, pool, _step_size(dt_softplus, dt_limit))


def _checked(shapes: Shapes, leading: str, given: Inputs) -> Inputs:
    x = shapes.array("x", given.x, f"{leading} heads dim")
    inputs = Inputs(
        x=x,
        dt=shapes.array("dt", given.dt, f"{leading} heads"),
        A=shapes.array("A", given.A, "heads"),
        B=shapes.array("B", given.B, f"{leading} groups state", [x.dtype]),
        C=shapes.array("C", given.C, f"{leading} groups state", [x.dtype]),
        D=shapes.optional(
            "D", given.D, "heads dim" if getattr(given.D, "ndim", 1) > 1 else "heads"
        ),
        z=shapes.optional("z", given.z, f"{leading} heads dim"),
        dt_bias=shapes.optional("dt_bias", given.dt_bias, "heads"),
    )
    shapes.divides("groups", "heads")
    return inputs


def _step_size(softplus: bool, limit: tuple[float, float]) -> StepSize:
    if not isinstance(limit, tuple | list) or len(limit) != 2:
        raise TypeError(f"dt_limit must be a pair (low, high), got {limit!r}")
    low, high = (number("dt_limit", bound) for bound in limit)
    if low > high:
        raise ValueError(f"dt_limit must have low ≤ high, got {limit!r}")
    return StepSize(flag("dt_softplus", softplus), low, high)


def _limits(inputs: Inputs) -> str | None:
    size = inputs.B.shape[-1]
    return (
        f"the state size is {size}, and the kernel takes {MAX_STATE}" if size > MAX_STATE else None
    )


_FAMILY = Family(
    "ssd",
    "heads dim state",
    token=formulas.token,
    chunk=formulas.chunk,
    load_token=load_token,
    hopper=Hopper(lazily("scan.ssd", "prefill"), lazily("scan.ssd", "obstacle"), ssd_is_faster),
    prefill=prefill,
    across=formulas.across,
    limits=_limits,
    backward=Backward(gradients),
)
