"""The steps that recurrent layers share: project, convolve, recur, gate, and project again."""

import abc
import dataclasses
import functools
from collections.abc import Callable
from typing import Any, ClassVar, NamedTuple, TypeAlias

from jax import Array
from jaxtyping import Float

from recurrent_jax.layers.base import Cache, CacheShapes, Layer, LayerIndex
from recurrent_jax.layers.config import is_chosen
from recurrent_jax.layers.weights import Arrays, Parameter, Parameters, linear, project
from recurrent_jax.ops.checks import flag
from recurrent_jax.ops.conv.api import causal_conv, conv_decode, conv_prefill, conv_verify
from recurrent_jax.ops.dispatch import Backend
from recurrent_jax.ops.packed import with_nan
from recurrent_jax.ops.recurrence.commit import recoverssm_commit
from recurrent_jax.plans.metadata import Ints, integer
from recurrent_jax.plans.plan import Plan, batch_of, speculative_flags


class Forms(NamedTuple):
    """The four ops of a convolution or a recurrence."""

    dense: Callable[..., Any]
    prefill: Callable[..., Any]
    decode: Callable[..., Any]
    verify: Callable[..., Any]


Operands: TypeAlias = tuple[tuple[Array, ...], dict[str, Any]]  # An op's arrays and options.
_Run: TypeAlias = Callable[[Forms, str, Operands], Array]  # Runs an op on the pool of that name.
_CONV = Forms(causal_conv, conv_prefill, conv_decode, conv_verify)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Recurrent(Layer):
    """The base of the recurrent layers. A stream is an operand that is convolved, such as q or B.

    Each stream has its own projection, filter and pool. Kernels read whole arrays, so the parts of
    one fused stream would have to be copied out.
    """

    taps: int = 4

    _FORMS: ClassVar[Forms]

    def __post_init__(self) -> None:
        super().__post_init__()
        integer(self._name("taps"), self.taps, 2)

    @abc.abstractmethod
    def _streams(self) -> dict[str, int]:
        """Returns the number of channels of each convolved stream."""

    @abc.abstractmethod
    def _state_shape(self) -> tuple[int, int, int]: ...

    @abc.abstractmethod
    def _operands(self, weights: Arrays, x: Array, *streams: Array) -> Operands: ...

    @abc.abstractmethod
    def _gate(self, weights: Arrays, x: Array, y: Array, backend: Backend) -> Array:
        """Computes the output projection's input from the recurrence's output, `y`."""

    def verify(
        self,
        weights: Arrays,
        x: Float[Array, "tokens hidden"],
        cache: Cache,
        plan: Plan,
        *,
        mixed: bool = True,
        layer: LayerIndex = None,
        backend: Backend = "auto",
    ) -> tuple[Float[Array, "tokens hidden"], Cache, Any]:
        weights, x = self._checked_step(weights, x, cache, plan)
        pools, records = _Pools(dict(cache), plan, layer, backend), {}

        def run(forms: Forms, name: str, operands: Operands) -> Array:
            # The write goes first: a later one would have to copy the pool that verify reads.
            others = pools.advance(forms, name, operands) if flag("mixed", mixed) else 0
            y, records[name] = pools.call(forms.verify, name, operands)
            return y + others

        y = self._mix(weights, x, run, backend)
        return with_nan(y, None if mixed else _ordinary_rows(plan)), pools.cache, records

    def commit(
        self,
        records: Any,
        cache: Cache,
        plan: Plan,
        accepted: Ints,
        *,
        layer: LayerIndex = None,
        backend: Backend = "auto",
    ) -> Cache:
        self._check_names("records", records, self.cache_shapes())
        self._check_names("cache", cache, self.cache_shapes())
        commit = functools.partial(
            recoverssm_commit, plan=plan, accepted=accepted, layer=layer, backend=backend
        )
        return {
            name: commit(records[name], None, pool, None)[0]
            if name == "state"
            else commit(None, records[name], None, pool)[1]
            for name, pool in cache.items()
        }

    def _stream_parameters(
        self, bias: bool | tuple[str, ...] = False, conv_bias: bool = False
    ) -> Parameters:
        parameters: Parameters = {}
        for name, channels in self._streams().items():
            parameters |= linear(f"{name}_proj", self.hidden, channels, is_chosen(name, bias))
            parameters[f"{name}_conv"] = Parameter("filter", (channels, self.taps))
            if conv_bias:
                parameters[f"{name}_conv_bias"] = Parameter("bias", (channels,))
        return parameters

    def cache_shapes(self) -> CacheShapes:
        histories: CacheShapes = {
            f"{name}_conv": ("slots", self.taps - 1, channels)
            for name, channels in self._streams().items()
        }
        return histories | {"state": ("slots", *self._state_shape())}

    def mix_dense(
        self, weights: Arrays, x: Array, segment_ids: Array | None, backend: Backend
    ) -> Array:
        def run(forms: Forms, _: str, operands: Operands) -> Array:
            return forms.dense(
                *operands[0], **operands[1], segment_ids=segment_ids, backend=backend
            )[0]

        return self._mix(weights, x, run, backend)

    def mix_step(
        self,
        weights: Arrays,
        x: Array,
        cache: Cache,
        plan: Plan,
        layer: LayerIndex,
        backend: Backend,
    ) -> tuple[Array, Cache]:
        pools = _Pools(dict(cache), plan, layer, backend)
        return self._mix(weights, x, pools.advance, backend), pools.cache

    def _mix(self, weights: Arrays, x: Array, run: _Run, backend: Backend) -> Array:
        def stream(name: str) -> Array:
            arrays = project(weights, f"{name}_proj", x), weights[f"{name}_conv"]
            options = {"bias": weights.get(f"{name}_conv_bias"), "activation": "silu"}
            return run(_CONV, f"{name}_conv", (arrays, options))

        y = run(self._FORMS, "state", self._operands(weights, x, *map(stream, self._streams())))
        return self.project_out(weights, self._gate(weights, x, y, backend))


def _ordinary_rows(plan: Plan) -> Array:
    """Flags the packed rows of the requests that are not speculative."""
    owners = plan.owners
    return (owners >= 0) & ~speculative_flags(plan)[owners]


class _Pools(NamedTuple):
    """One call's own copy of the cache's dictionary, which `advance` updates."""

    cache: Cache
    plan: Plan
    layer: LayerIndex
    backend: Backend

    def call(self, op: Callable[..., Any], name: str, operands: Operands) -> Any:
        arrays, options = operands
        pool = self.cache[name]
        return op(*arrays, pool, self.plan, **options, layer=self.layer, backend=self.backend)

    def advance(self, forms: Forms, name: str, operands: Operands) -> Array:
        op = forms.decode if batch_of(self.plan).longest == 1 else forms.prefill
        y, self.cache[name] = self.call(op, name, operands)
        return y
