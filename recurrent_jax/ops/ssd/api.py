"""The public Mamba-2 ops."""

import math
from typing import Any

import numpy as np
from jax import Array
from jaxtyping import Float, Int

from pallas_kernels.ssd import backends
from pallas_kernels.ssd.inputs import SSDInputs, StepRule
from recurrent_jax.ops.binding import Binding, Layer
from recurrent_jax.ops.checks import Shapes, flag, number
from recurrent_jax.ops.dispatch import Backend
from recurrent_jax.ops.eager import jitted_when_eager
from recurrent_jax.ops.recurrence.commit import Records
from recurrent_jax.ops.recurrence.family import Family
from recurrent_jax.ops.sequence import AxisName
from recurrent_jax.ops.ssd import formulas
from recurrent_jax.ops.ssd.docstrings import SSD
from recurrent_jax.plans.docstrings import documented
from recurrent_jax.plans.plan import Plan

_LARGEST_FLOAT32 = float(np.finfo(np.float32).max)
_NO_LIMIT = (0.0, math.inf)


@documented(SSD, rows="batch, time")
@jitted_when_eager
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
    segment_ids: Int[Array, "batch time"] | None = None,
    sequence_axis: AxisName | None = None,
    backend: Backend = "auto",
) -> tuple[Float[Array, "batch time heads dim"], Float[Array, "batch heads dim state"]]:
    """Runs the Mamba-2 recurrence over a dense batch. It is differentiable.

    $formula

    Args:
        $operands
        $options
        initial_state: `[batch, heads, dim, state]`. Zeros by default.
        $document_states
        $sequence_axis
        $backend

    Returns:
        y, with the shape and dtype of `x`; and the final state `[batch, heads, dim, state]`, in the
        dtype of `initial_state`, or else float32.

    Example:
        With no decay, and ones for the rest, the state counts the tokens.

        >>> ones = jnp.ones((1, 3, 1, 1))
        >>> y, state = rj.ssd(ones, ones[..., 0], jnp.zeros(1), ones, ones)
        >>> y.ravel().tolist(), state.item()
        ([1.0, 2.0, 3.0], 3.0)

    $paper
    """
    shapes = Shapes(on_mesh=True, backend=backend)
    inputs = _checked(shapes, "batch time", SSDInputs(x, dt, A, B, C, D, z, dt_bias))
    rule = _step_size(dt_softplus, dt_limit)
    return _FAMILY.dense(backend, shapes, inputs, initial_state, rule, segment_ids, sequence_axis)


@documented(SSD, rows="tokens")
@jitted_when_eager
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
    """Runs the Mamba-2 recurrence within each packed request, with no pool. It is differentiable.

    $formula

    Args:
        $operands
        $lengths_plan
        $options
        initial_state: `[requests, heads, dim, state]`. Zeros by default.
        $backend

    Returns:
        y, with the shape and dtype of `x`, and zero for padding rows; and the final states
        `[requests, heads, dim, state]`, in the dtype of `initial_state`, or else float32. An empty
        request keeps its initial state.

    $paper
    """
    binding = Binding(plan, backend=backend)
    inputs = _checked(binding.shapes, "tokens", SSDInputs(x, dt, A, B, C, D, z, dt_bias))
    return _FAMILY.packed(
        backend, binding, inputs, initial_state, _step_size(dt_softplus, dt_limit)
    )


@documented(SSD, rows="tokens")
@jitted_when_eager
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
    """Runs the Mamba-2 recurrence over packed requests whose states are in a pool.

    $prefill

    $formula

    Args:
        $operands
        $pool
        $slots_plan
        $options
        $layer
        $backend

    Returns:
        y and the pool. y has the shape and dtype of `x`.
        $served

    Example:
        The state counts the tokens. One request resumes from slot 1, and one starts in slot 0.

        >>> capacity = rj.Capacity(tokens=4, requests=2, slots=2)
        >>> plan = rj.plan_batch([1, 2], computed=[10, 0], slots=[1, 0], capacity=capacity)
        >>> ones, pool = jnp.ones((4, 1, 1)), jnp.full((2, 1, 1, 1), 10.0)
        >>> y, pool = rj.ssd_prefill(ones, ones[..., 0], jnp.zeros(1), ones, ones, pool, plan)
        >>> y.ravel().tolist(), pool.ravel().tolist()
        ([11.0, 1.0, 2.0, 0.0], [2.0, 11.0])

    $paper
    """
    binding = Binding(plan, layer)
    inputs = _checked(binding.shapes, "tokens", SSDInputs(x, dt, A, B, C, D, z, dt_bias))
    return _FAMILY.prefill(backend, binding, inputs, pool, _step_size(dt_softplus, dt_limit))


@documented(SSD, rows="tokens")
@jitted_when_eager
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
    """Runs the Mamba-2 recurrence for one new token of each request.

    $decode

    $formula

    Args:
        $operands
        $pool
        $decode_plan
        $options
        $layer
        $backend

    Returns:
        y and the pool. y has the shape and dtype of `x`.
        $served

    $paper
    """
    binding = Binding(plan, layer, decode=True)
    inputs = _checked(binding.shapes, "tokens", SSDInputs(x, dt, A, B, C, D, z, dt_bias))
    return _FAMILY.decode(backend, binding, inputs, pool, _step_size(dt_softplus, dt_limit))


@documented(SSD, rows="tokens")
@jitted_when_eager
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
    """Runs the Mamba-2 recurrence over draft tokens, for speculative decoding.

    $verify

    $formula

    Args:
        $operands
        pool: `[slots, heads, dim, state]`: the states, which are only read.
        $verify_plan
        $options
        $layer
        $backend

    Returns:
        y, and the `Records` for `recoverssm_commit`. y has the shape and dtype of `x`.
        $verified

    $paper
    """
    binding = Binding(plan, layer, speculative=True)
    inputs = _checked(binding.shapes, "tokens", SSDInputs(x, dt, A, B, C, D, z, dt_bias))
    return _FAMILY.verify(backend, binding, inputs, pool, _step_size(dt_softplus, dt_limit))


def _checked(shapes: Shapes, leading: str, given: SSDInputs) -> SSDInputs:
    """Checks the operands, whose token axes are named by `leading`."""
    x = shapes.array("x", given.x, f"{leading} heads dim")
    inputs = SSDInputs(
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


def _step_size(softplus: bool, limit: tuple[float, float]) -> StepRule:
    if not isinstance(limit, tuple | list) or len(limit) != 2:
        raise TypeError(f"dt_limit must be a pair (low, high), got {limit!r}")
    low, high = (number("dt_limit", bound) for bound in limit)
    if low > high:
        raise ValueError(f"dt_limit must have low ≤ high, got {limit!r}")
    high = high if high <= _LARGEST_FLOAT32 else math.inf  # Configs write no limit as 1e308 too.
    return StepRule(flag("dt_softplus", softplus), low, high)


def _dims(inputs: SSDInputs) -> Any:
    rows, shared = "batch time heads dim", "batch time groups state"
    skip = "heads dim" if getattr(inputs.D, "ndim", 1) > 1 else "heads"
    return SSDInputs._make([rows, "batch time heads", "heads", shared, shared, skip, rows, "heads"])


_FAMILY = Family(
    "ssd",
    "heads dim state",
    dims=_dims,
    token=formulas.token,
    chunk=formulas.chunk,
    across=formulas.across,
    prefill=backends.PREFILL,
    decode=backends.DECODE,
    verify=backends.VERIFY,
)
