"""The public convolution ops."""

from typing import Any, Literal

from jax import Array
from jaxtyping import Float, Int

from pallas_kernels.conv import backends
from pallas_kernels.conv import kernels as kernels
from pallas_kernels.conv.inputs import ConvInputs
from pallas_kernels.recurrence.mixed import mixed_backends
from recurrent_jax.ops.binding import Binding, Layer
from recurrent_jax.ops.checks import Shapes, one_of
from recurrent_jax.ops.conv import formula
from recurrent_jax.ops.conv.docstrings import CONV
from recurrent_jax.ops.dims import Dims
from recurrent_jax.ops.dispatch import Backend, Op
from recurrent_jax.ops.documents import checked_starts
from recurrent_jax.ops.eager import jitted_when_eager
from recurrent_jax.ops.recurrence.as_packed import dense_backends
from recurrent_jax.ops.sequence import AxisName, MeshAxis
from recurrent_jax.plans.docstrings import documented
from recurrent_jax.plans.plan import Plan

_ACTIVATIONS: tuple[Literal["silu"] | None, ...] = (None, "silu")


@documented(CONV, rows="batch, time")
@jitted_when_eager
def causal_conv(
    x: Float[Array, "batch time channels"],
    weight: Float[Array, "channels taps"],
    *,
    bias: Float[Array, " channels"] | None = None,
    activation: Literal["silu"] | None = None,
    initial_state: Float[Array, "batch taps-1 channels"] | None = None,
    segment_ids: Int[Array, "batch time"] | None = None,
    sequence_axis: AxisName | None = None,
    backend: Backend = "auto",
) -> tuple[Float[Array, "batch time channels"], Float[Array, "batch taps-1 channels"]]:
    """Runs a causal depthwise convolution over a dense batch. It is differentiable.

    $formula

    Args:
        $operands
        $options
        initial_state: `[batch, taps − 1, channels]`: the inputs before `x`, oldest first. Zeros by
            default.
        $document_states
        $sequence_axis
        $backend

    Returns:
        y, with the shape and dtype of `x`; and the final state `[batch, taps − 1, channels]`, in
        the dtype of `initial_state`, or else of `x`.

    Example:
        >>> x, weight = jnp.array([[[4.0], [5.0]]]), jnp.array([[1.0, 10.0]])
        >>> y, state = rj.causal_conv(x, weight)
        >>> y.ravel().tolist(), state.item()
        ([40.0, 54.0], 5.0)
    """
    shapes = Shapes(on_mesh=True, backend=backend)
    inputs = _inputs(shapes, "batch time", x, weight, bias)
    shapes.fix("history", shapes["taps"] - 1, "weight's taps − 1")
    state = shapes.or_zeros(
        "initial_state", initial_state, "batch history channels", inputs.x.dtype
    )
    activation = one_of("activation", activation, _ACTIVATIONS)
    starts = checked_starts(shapes, segment_ids, sequence_axis)
    if sequence_axis is None:
        y, state = _DENSE(backend, inputs, state, starts, activation=activation)
        return y, state
    axis, history = MeshAxis.named(sequence_axis), shapes["history"]
    if shapes["time"] < history:
        raise ValueError(
            f"with sequence_axis, x needs {history} tokens on each device for weight's "
            f"{history + 1} taps, got {shapes['time']}"
        )
    state = axis.shift(inputs.x[:, -history:].astype(state.dtype), state)
    y, state = _DENSE(backend, inputs, state, None, activation=activation)
    return y, axis.last(state)


@documented(CONV, rows="tokens")
@jitted_when_eager
def packed_conv(
    x: Float[Array, "tokens channels"],
    weight: Float[Array, "channels taps"],
    plan: Plan,
    *,
    bias: Float[Array, " channels"] | None = None,
    activation: Literal["silu"] | None = None,
    initial_state: Float[Array, "requests taps-1 channels"] | None = None,
    backend: Backend = "auto",
) -> tuple[Float[Array, "tokens channels"], Float[Array, "requests taps-1 channels"]]:
    """Runs a causal depthwise convolution within each packed request. It is differentiable.

    $formula

    Args:
        $operands
        $lengths_plan
        $options
        initial_state: `[requests, taps − 1, channels]`: the inputs before each request's, oldest
            first. Zeros by default.
        $backend

    Returns:
        y, with the shape and dtype of `x`, and zero for padding rows; and the final states
        `[requests, taps − 1, channels]`, in the dtype of `initial_state`, or else of `x`. An empty
        request keeps its initial state.
    """
    binding = Binding(plan, backend=backend)
    inputs = _inputs(binding.shapes, "tokens", x, weight, bias)
    binding.shapes.fix("history", binding.shapes["taps"] - 1, "weight's taps − 1")
    states = binding.states(initial_state, "history channels", inputs.x.dtype)
    activation = one_of("activation", activation, _ACTIVATIONS)
    y, states = _DOCUMENTS(backend, inputs, states, binding.batch, activation=activation)
    return y, states


@documented(CONV, rows="tokens")
@jitted_when_eager
def conv_prefill(
    x: Float[Array, "tokens channels"],
    weight: Float[Array, "channels taps"],
    pool: Float[Array, "*layers slots history channels"],
    plan: Plan,
    *,
    bias: Float[Array, " channels"] | None = None,
    activation: Literal["silu"] | None = None,
    layer: Layer = None,
    backend: Backend = "auto",
) -> tuple[Float[Array, "tokens channels"], Float[Array, "*layers slots history channels"]]:
    """Runs a causal depthwise convolution over packed requests whose states are in a pool.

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
    """
    y, slots = _serve(_PREFILL, Binding(plan, layer), x, weight, pool, bias, activation, backend)
    return y, slots.reshape(pool.shape)


@documented(CONV, rows="tokens")
@jitted_when_eager
def conv_decode(
    x: Float[Array, "tokens channels"],
    weight: Float[Array, "channels taps"],
    pool: Float[Array, "*layers slots history channels"],
    plan: Plan,
    *,
    bias: Float[Array, " channels"] | None = None,
    activation: Literal["silu"] | None = None,
    layer: Layer = None,
    backend: Backend = "auto",
) -> tuple[Float[Array, "tokens channels"], Float[Array, "*layers slots history channels"]]:
    """Runs a causal depthwise convolution for one new token of each request.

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
    """
    binding = Binding(plan, layer, decode=True)
    y, slots = _serve(_DECODE, binding, x, weight, pool, bias, activation, backend)
    return y, slots.reshape(pool.shape)


@documented(CONV, rows="tokens")
@jitted_when_eager
def conv_verify(
    x: Float[Array, "tokens channels"],
    weight: Float[Array, "channels taps"],
    pool: Float[Array, "*layers slots history channels"],
    plan: Plan,
    *,
    bias: Float[Array, " channels"] | None = None,
    activation: Literal["silu"] | None = None,
    layer: Layer = None,
    backend: Backend = "auto",
) -> tuple[Float[Array, "tokens channels"], Float[Array, "requests width channels"]]:
    """Runs a causal depthwise convolution over draft tokens, for speculative decoding.

    $verify

    $formula

    Args:
        $operands
        pool: `[slots, history, channels]`, which is only read. The first `taps − 1` rows of a slot
            are its state, oldest first.
        $verify_plan
        $options
        $layer
        $backend

    Returns:
        y, and the window for `recoverssm_commit`. y has the shape and dtype of `x`.
        $verified
        The window is `[requests, taps − 1 + capacity.speculative_tokens, channels]`, and holds each
        request's state and then its inputs.
    """
    binding = Binding(plan, layer, speculative=True)
    return _serve(_VERIFY, binding, x, weight, pool, bias, activation, backend)


def _inputs(shapes: Shapes, leading: str, x: Any, weight: Any, bias: Any) -> ConvInputs:
    inputs = ConvInputs(
        shapes.array("x", x, f"{leading} channels"),
        shapes.array("weight", weight, "channels taps"),
        shapes.optional("bias", bias, "channels"),
    )
    if shapes["taps"] < 2:
        raise ValueError(f"weight must have at least 2 taps, got shape {inputs.weight.shape}")
    return inputs


def _serve(
    op: Op,
    binding: Binding,
    x: Array,
    weight: Array,
    pool: Array,
    bias: Array | None,
    activation: str | None,
    backend: Backend,
) -> tuple[Array, Array]:
    """Checks the arguments of a prefill, decode or verify, and runs `op` on the pool."""
    shapes = binding.shapes
    inputs = _inputs(shapes, "tokens", x, weight, bias)
    slots = binding.pool("pool", pool, "history channels")
    if shapes["history"] < shapes["taps"] - 1:
        raise ValueError(
            f"pool must hold {shapes['taps'] - 1} rows of history for weight's {shapes['taps']} "
            f"taps, got shape {pool.shape}"
        )
    activation = one_of("activation", activation, _ACTIVATIONS)
    y, state = op(backend, inputs, slots, binding.batch, activation=activation)
    return y, state


def _dims(*_: Any) -> Dims:
    operands: Any = "batch time channels", "channels taps", "channels"
    state = "batch history channels"
    return Dims((ConvInputs(*operands), state, "batch time"), (operands[0], state))


_PACKED, _TRAIN = (formula.packed, formula.packed), "causal_conv or packed_conv"
_DOCUMENTS = Op(
    "packed_conv", *_PACKED, backends.PREFILL, derivative=formula.packed, every_mode=True
)
# A history is small, and the prefill kernel spends far more on a request than moving it.
_MIXED = mixed_backends(backends.PREFILL, backends.DECODE, least_bytes=4 << 20)
_PREFILL = Op("conv_prefill", *_PACKED, _MIXED, derivative=_TRAIN)
_DECODE = Op("conv_decode", *_PACKED, backends.DECODE, derivative=_TRAIN)
_VERIFY = Op("conv_verify", formula.verify, formula.verify, backends.VERIFY, derivative=_TRAIN)
_DENSE = Op(
    "causal_conv",
    formula.dense,
    formula.dense,
    dense_backends(backends.PREFILL, backends.DECODE),
    derivative=formula.dense,
    every_mode=True,
    dims=_dims,
)
