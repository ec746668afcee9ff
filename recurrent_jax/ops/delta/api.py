"""The public delta-rule ops."""

from typing import Any

from jax import Array
from jaxtyping import Float, Int

from pallas_kernels.delta import backends
from pallas_kernels.delta.inputs import LEAST_BOUND, DeltaInputs, Rule
from recurrent_jax.ops.binding import Binding, Layer
from recurrent_jax.ops.checks import Shapes, flag, number, positive
from recurrent_jax.ops.delta import formulas
from recurrent_jax.ops.delta.docstrings import DELTA
from recurrent_jax.ops.dispatch import Backend
from recurrent_jax.ops.eager import jitted_when_eager
from recurrent_jax.ops.recurrence.commit import Records
from recurrent_jax.ops.recurrence.family import Family
from recurrent_jax.ops.sequence import AxisName
from recurrent_jax.plans.docstrings import documented
from recurrent_jax.plans.plan import Plan


@documented(DELTA, rows="batch, time")
@jitted_when_eager
def delta_rule(
    q: Float[Array, "batch time key_heads key_dim"],
    k: Float[Array, "batch time key_heads key_dim"],
    v: Float[Array, "batch time heads value_dim"],
    gate: Float[Array, "batch time heads *key_dim"],
    beta: Float[Array, "batch time heads"],
    *,
    A_log: Float[Array, " heads"] | None = None,
    dt_bias: Float[Array, "heads *key_dim"] | None = None,
    lower_bound: float | None = None,
    scale: float | None = None,
    normalize_qk: bool = True,
    activate_gate: bool = True,
    activate_beta: bool = True,
    negative_eigenvalues: bool = False,
    initial_state: Float[Array, "batch heads value_dim key_dim"] | None = None,
    segment_ids: Int[Array, "batch time"] | None = None,
    sequence_axis: AxisName | None = None,
    backend: Backend = "auto",
) -> tuple[
    Float[Array, "batch time heads value_dim"], Float[Array, "batch heads value_dim key_dim"]
]:
    """Runs the gated delta rule, KDA or Gated DeltaNet, over a dense batch. It is differentiable.

    $formula

    Args:
        $operands
        $options
        initial_state: `[batch, heads, value_dim, key_dim]`. Zeros by default.
        $document_states
        $sequence_axis
        $backend

    Returns:
        o, with the shape and dtype of `v`; and the final state
        `[batch, heads, value_dim, key_dim]`, in the dtype of `initial_state`, or else float32.

    Example:
        With β = 1 and no decay, each value replaces the last one that was stored under its key.

        >>> k, v = jnp.ones((1, 2, 1, 1)), jnp.array([5.0, 7.0]).reshape(1, 2, 1, 1)
        >>> g, beta = jnp.zeros((1, 2, 1)), jnp.ones((1, 2, 1))
        >>> given = {"normalize_qk": False, "activate_gate": False, "activate_beta": False}
        >>> o, state = rj.delta_rule(k, k, v, g, beta, **given)
        >>> o.ravel().tolist(), state.item()
        ([5.0, 7.0], 7.0)

    $paper
    """
    shapes = Shapes(on_mesh=True, backend=backend)
    inputs = _checked(shapes, "batch time", DeltaInputs(q, k, v, gate, beta, A_log, dt_bias))
    rule = _rule(
        inputs, lower_bound, scale, normalize_qk, activate_gate, activate_beta, negative_eigenvalues
    )
    return _FAMILY.dense(backend, shapes, inputs, initial_state, rule, segment_ids, sequence_axis)


@documented(DELTA, rows="tokens")
@jitted_when_eager
def packed_delta_rule(
    q: Float[Array, "tokens key_heads key_dim"],
    k: Float[Array, "tokens key_heads key_dim"],
    v: Float[Array, "tokens heads value_dim"],
    gate: Float[Array, "tokens heads *key_dim"],
    beta: Float[Array, "tokens heads"],
    plan: Plan,
    *,
    A_log: Float[Array, " heads"] | None = None,
    dt_bias: Float[Array, "heads *key_dim"] | None = None,
    lower_bound: float | None = None,
    scale: float | None = None,
    normalize_qk: bool = True,
    activate_gate: bool = True,
    activate_beta: bool = True,
    negative_eigenvalues: bool = False,
    initial_state: Float[Array, "requests heads value_dim key_dim"] | None = None,
    backend: Backend = "auto",
) -> tuple[
    Float[Array, "tokens heads value_dim"], Float[Array, "requests heads value_dim key_dim"]
]:
    """Runs the gated delta rule within each packed request, with no pool. It is differentiable.

    $formula

    Args:
        $operands
        $lengths_plan
        $options
        initial_state: `[requests, heads, value_dim, key_dim]`. Zeros by default.
        $backend

    Returns:
        o, with the shape and dtype of `v`, and zero for padding rows; and the final states
        `[requests, heads, value_dim, key_dim]`, in the dtype of `initial_state`, or else float32.
        An empty request keeps its initial state.

    $paper
    """
    binding = Binding(plan, backend=backend)
    inputs = _checked(binding.shapes, "tokens", DeltaInputs(q, k, v, gate, beta, A_log, dt_bias))
    rule = _rule(
        inputs, lower_bound, scale, normalize_qk, activate_gate, activate_beta, negative_eigenvalues
    )
    return _FAMILY.packed(backend, binding, inputs, initial_state, rule)


@documented(DELTA, rows="tokens")
@jitted_when_eager
def delta_rule_prefill(
    q: Float[Array, "tokens key_heads key_dim"],
    k: Float[Array, "tokens key_heads key_dim"],
    v: Float[Array, "tokens heads value_dim"],
    gate: Float[Array, "tokens heads *key_dim"],
    beta: Float[Array, "tokens heads"],
    pool: Float[Array, "*layers slots heads value_dim key_dim"],
    plan: Plan,
    *,
    A_log: Float[Array, " heads"] | None = None,
    dt_bias: Float[Array, "heads *key_dim"] | None = None,
    lower_bound: float | None = None,
    scale: float | None = None,
    normalize_qk: bool = True,
    activate_gate: bool = True,
    activate_beta: bool = True,
    negative_eigenvalues: bool = False,
    layer: Layer = None,
    backend: Backend = "auto",
) -> tuple[
    Float[Array, "tokens heads value_dim"], Float[Array, "*layers slots heads value_dim key_dim"]
]:
    """Runs the gated delta rule over packed requests whose states are in a pool.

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
        o and the pool. o has the shape and dtype of `v`.
        $served

    $paper
    """
    binding = Binding(plan, layer)
    inputs = _checked(binding.shapes, "tokens", DeltaInputs(q, k, v, gate, beta, A_log, dt_bias))
    rule = _rule(
        inputs, lower_bound, scale, normalize_qk, activate_gate, activate_beta, negative_eigenvalues
    )
    return _FAMILY.prefill(backend, binding, inputs, pool, rule)


@documented(DELTA, rows="tokens")
@jitted_when_eager
def delta_rule_decode(
    q: Float[Array, "tokens key_heads key_dim"],
    k: Float[Array, "tokens key_heads key_dim"],
    v: Float[Array, "tokens heads value_dim"],
    gate: Float[Array, "tokens heads *key_dim"],
    beta: Float[Array, "tokens heads"],
    pool: Float[Array, "*layers slots heads value_dim key_dim"],
    plan: Plan,
    *,
    A_log: Float[Array, " heads"] | None = None,
    dt_bias: Float[Array, "heads *key_dim"] | None = None,
    lower_bound: float | None = None,
    scale: float | None = None,
    normalize_qk: bool = True,
    activate_gate: bool = True,
    activate_beta: bool = True,
    negative_eigenvalues: bool = False,
    layer: Layer = None,
    backend: Backend = "auto",
) -> tuple[
    Float[Array, "tokens heads value_dim"], Float[Array, "*layers slots heads value_dim key_dim"]
]:
    """Runs the gated delta rule for one new token of each request.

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
        o and the pool. o has the shape and dtype of `v`.
        $served

    $paper
    """
    binding = Binding(plan, layer, decode=True)
    inputs = _checked(binding.shapes, "tokens", DeltaInputs(q, k, v, gate, beta, A_log, dt_bias))
    rule = _rule(
        inputs, lower_bound, scale, normalize_qk, activate_gate, activate_beta, negative_eigenvalues
    )
    return _FAMILY.decode(backend, binding, inputs, pool, rule)


@documented(DELTA, rows="tokens")
@jitted_when_eager
def delta_rule_verify(
    q: Float[Array, "tokens key_heads key_dim"],
    k: Float[Array, "tokens key_heads key_dim"],
    v: Float[Array, "tokens heads value_dim"],
    gate: Float[Array, "tokens heads *key_dim"],
    beta: Float[Array, "tokens heads"],
    pool: Float[Array, "*layers slots heads value_dim key_dim"],
    plan: Plan,
    *,
    A_log: Float[Array, " heads"] | None = None,
    dt_bias: Float[Array, "heads *key_dim"] | None = None,
    lower_bound: float | None = None,
    scale: float | None = None,
    normalize_qk: bool = True,
    activate_gate: bool = True,
    activate_beta: bool = True,
    negative_eigenvalues: bool = False,
    layer: Layer = None,
    backend: Backend = "auto",
) -> tuple[Float[Array, "tokens heads value_dim"], Records]:
    """Runs the gated delta rule over draft tokens, for speculative decoding.

    $verify

    $formula

    Args:
        $operands
        pool: `[slots, heads, value_dim, key_dim]`: the states, which are only read.
        $verify_plan
        $options
        $layer
        $backend

    Returns:
        o, and the `Records` for `recoverssm_commit`. o has the shape and dtype of `v`.
        $verified

    $paper
    """
    binding = Binding(plan, layer, speculative=True)
    inputs = _checked(binding.shapes, "tokens", DeltaInputs(q, k, v, gate, beta, A_log, dt_bias))
    rule = _rule(
        inputs, lower_bound, scale, normalize_qk, activate_gate, activate_beta, negative_eigenvalues
    )
    return _FAMILY.verify(backend, binding, inputs, pool, rule)


def _checked(shapes: Shapes, leading: str, given: DeltaInputs) -> DeltaInputs:
    """Checks the operands, whose token axes are named by `leading`."""
    q = shapes.array("q", given.q, f"{leading} key_heads key_dim")
    gate_dims = "heads key_dim" if getattr(given.gate, "ndim", 0) >= q.ndim else "heads"
    inputs = DeltaInputs(
        q=q,
        k=shapes.array("k", given.k, f"{leading} key_heads key_dim", [q.dtype]),
        v=shapes.array("v", given.v, f"{leading} heads value_dim", [q.dtype]),
        gate=shapes.array("gate", given.gate, f"{leading} {gate_dims}"),
        beta=shapes.array("beta", given.beta, f"{leading} heads"),
        A_log=shapes.optional("A_log", given.A_log, "heads"),
        dt_bias=shapes.optional("dt_bias", given.dt_bias, gate_dims),
    )
    shapes.divides("key_heads", "heads")
    return inputs


def checked_bound(name: str, value: object) -> float | None:
    if value is None:
        return None
    if not LEAST_BOUND <= (bound := number(name, value)) < 0:
        raise ValueError(f"{name} must be from {LEAST_BOUND} up to 0, got {bound}")
    return bound


def _rule(
    inputs: DeltaInputs,
    lower_bound: float | None,
    scale: float | None,
    normalize_qk: bool,
    activate_gate: bool,
    activate_beta: bool,
    negative_eigenvalues: bool,
) -> Rule:
    lower_bound = checked_bound("lower_bound", lower_bound)
    if not flag("activate_gate", activate_gate):
        unused = {"A_log": inputs.A_log, "dt_bias": inputs.dt_bias, "lower_bound": lower_bound}
        for name, value in unused.items():
            if value is not None:
                raise ValueError(
                    f"{name} is part of the gate's activation, but activate_gate=False"
                )
    doubled = flag("negative_eigenvalues", negative_eigenvalues)
    if not flag("activate_beta", activate_beta) and doubled:
        raise ValueError(
            "negative_eigenvalues is part of beta's activation, but activate_beta=False"
        )
    return Rule(
        scale=inputs.k.shape[-1] ** -0.5 if scale is None else positive("scale", scale),
        normalize=flag("normalize_qk", normalize_qk),
        activate_gate=bool(activate_gate),
        lower_bound=lower_bound,
        activate_beta=bool(activate_beta),
        beta_range=2.0 if doubled else 1.0,
    )


def _dims(inputs: DeltaInputs) -> Any:
    keys, gate = "batch time key_heads key_dim", "heads key_dim" if inputs.per_channel else "heads"
    rows = (f"batch time {own}" for own in ("heads value_dim", gate, "heads"))
    return DeltaInputs._make([keys, keys, *rows, "heads", gate])


_FAMILY = Family(
    "delta_rule",
    "heads value_dim key_dim",
    dims=_dims,
    token=formulas.token,
    chunk=formulas.chunk,
    across=formulas.across,
    prefill=backends.PREFILL,
    decode=backends.DECODE,
    verify=backends.VERIFY,
)
