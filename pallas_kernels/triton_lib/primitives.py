"""The Triton for each primitive and intrinsic that holds no jaxpr of its own.

The results are the interpreter's, NaN included, but for rounding: on a GPU, division and the
special functions are good to about 2 ulp, and the latter flush subnormal numbers to zero.
"""

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import jax.numpy as jnp
import numpy as np
from jax.extend import core

from pallas_kernels.common.intrinsics import PREFIX
from pallas_kernels.triton_lib.source import SourceFile, Untranslatable, Value, type_name

# Every generated file starts with this.
PRELUDE = """\
import triton
import triton.language as tl
from triton.language.extra import libdevice


@triton.jit
def copy(a):
    return a


@triton.jit
def maximum(a, b):
    return tl.maximum(a, b, propagate_nan=tl.PropagateNan.ALL).to(a.dtype)


@triton.jit
def minimum(a, b):
    return tl.minimum(a, b, propagate_nan=tl.PropagateNan.ALL).to(a.dtype)
"""

_FLOAT32, _INT32, _INT64 = map(np.dtype, (np.float32, np.int32, np.int64))
_LEAST_DOT_SIZE = 16


@dataclasses.dataclass(frozen=True)
class Equation:
    """One equation, as a rule sees it."""

    source: SourceFile
    equation: core.JaxprEqn

    @property
    def params(self) -> dict[str, Any]:
        return dict(self.equation.params)

    @property
    def dtype(self) -> np.dtype:
        """The dtype of the result."""
        return np.dtype(self._result.dtype)

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of the result."""
        return tuple(self._result.shape)

    @property
    def _result(self) -> Any:
        return self.equation.outvars[0].aval

    def shape_of(self, operand: int) -> tuple[int, ...]:
        aval: Any = self.equation.invars[operand].aval
        return tuple(aval.shape)

    def whole(self, x: Value) -> Value:
        """The first operand, `x`, with its broadcasts carried out."""
        return x.broadcast_to(self.shape_of(0))

    def result(self, text: str, shape: tuple[int, ...] | None = None) -> Value:
        return self.source.compute(text, self.dtype, self.shape if shape is None else shape)

    def narrowed(self, text: str) -> str:
        """Casts back the result of an operation that Triton may do in 32 bits."""
        is_narrow = self.dtype.itemsize < 4 and self.dtype != np.bool_
        return f"({text}).to({type_name(self.dtype)})" if is_narrow else text


# A rule takes a `Equation` and the operands, and returns the result if there is one.
Translation: TypeAlias = Callable[..., Value | None]


def _is_float(dtype: np.dtype) -> bool:
    return bool(jnp.issubdtype(dtype, jnp.floating))


def _common_shape(values: Sequence[Value]) -> tuple[int, ...]:
    return np.broadcast_shapes(*(x.shape for x in values))


def _elementwise(template: str, step: Equation, *operands: Value) -> Value:
    if step.params.get("out_dtype") is not None:
        raise Untranslatable("it takes no `out_dtype`; cast the operands")
    if all(x.is_number for x in operands):  # Python's arithmetic differs, as in -7 // 2.
        operands = operands[0].as_tensor(), *operands[1:]
    return step.result(step.narrowed(template.format(*operands)), _common_shape(operands))


def _special(template: str, step: Equation, x: Value) -> Value:
    """A function that the GPU has for float32. 16-bit operands are widened for it."""
    if not _is_float(x.dtype) or x.dtype.itemsize > 4:
        raise Untranslatable(f"it takes floats of up to 32 bits, got {x.dtype.name}")
    wide = f"{x}.to(tl.float32)" if x.dtype != _FLOAT32 else x.as_tensor().text
    return step.result(step.narrowed(template.format(wide)), x.shape)


def _ptx(instruction: str, operand: str = "{0}") -> str:
    """The template of one float32 instruction. libdevice would add several around it."""
    text = f'"{instruction}.ftz.f32 $0, $1;", "=f,f", [{operand}]'
    return f"tl.inline_asm_elementwise({text}, tl.float32, is_pure=True, pack=1)"


def _divide(step: Equation, a: Value, b: Value) -> Value:
    """Triton's `//` rounds towards zero, as `lax.div` does."""
    return _elementwise("{0} / {1}" if _is_float(step.dtype) else "{0} // {1}", step, a, b)


def _negate(step: Equation, x: Value) -> Value:
    """Triton's `-x` is 0 − x, which costs an instruction and loses the sign of a zero."""
    return _elementwise("{0} * -1", step, x)


def _integer_pow(step: Equation, x: Value) -> Value:
    if (power := step.params["y"]) == -1:
        return _special(_ptx("rcp.approx"), step, x)
    if power < 1:
        raise Untranslatable(f"the power must be -1 or positive, got {power}")
    return _elementwise(" * ".join(["{0}"] * power), step, x)


def _select(step: Equation, which: Value, *cases: Value) -> Value:
    if which.dtype != np.bool_ or len(cases) != 2:
        raise Untranslatable("it takes a boolean and two cases")
    return _elementwise("tl.where({0}, {2}, {1})", step, which, *cases)


def _convert(step: Equation, x: Value) -> Value:
    if x.dtype == step.dtype:
        return x
    if step.dtype == np.bool_:
        return _elementwise("{0} != 0", step, x)
    if step.dtype.itemsize == 1 and _is_float(step.dtype):
        raise Untranslatable("Triton saturates a cast to fp8, where JAX gives NaN")
    return step.result(f"{x.as_tensor()}.to({type_name(step.dtype)})", x.shape)


def _place(x: Value, axes: Sequence[int], rank: int) -> Value:
    """Gives `x` this rank, with its own axes at these positions and a size of 1 at the others."""
    if list(axes) != sorted(axes):
        raise Untranslatable(f"it cannot reorder axes, as {tuple(axes)} does")
    if not x.shape or len(x.shape) == rank:
        return x
    sizes = dict(zip(axes, x.shape, strict=True))
    index = ", ".join(":" if axis in sizes else "None" for axis in range(rank))
    return Value(f"{x}[{index}]", x.dtype, tuple(sizes.get(axis, 1) for axis in range(rank)))


def _broadcast_in_dim(step: Equation, x: Value) -> Value:
    return _place(x, step.params["broadcast_dimensions"], len(step.shape))


def _broadcast_to(step: Equation, x: Value) -> Value:
    rank = len(step.shape)
    return _place(x, range(rank - len(x.shape), rank), rank)


def _iota(step: Equation) -> Value:
    axis = step.params["dimension"]
    size = step.shape[axis]
    counted = step.source.compute(f"tl.arange(0, {size})", _INT32, (size,))
    return _place(_convert(step, counted), [axis], len(step.shape))


def _reshape(step: Equation, x: Value) -> Value:
    if not x.shape:
        return x
    if step.params.get("dimensions") and step.equation.primitive.name == "reshape":
        raise Untranslatable("it cannot reorder axes")
    given = [size for size in step.shape_of(0) if size > 1]
    axes = [axis for axis, size in enumerate(step.shape) if size > 1]
    if len(given) == len(x.shape) and given == [step.shape[axis] for axis in axes]:
        return _place(x, axes, len(step.shape))  # New axes of size 1 keep the tile's layout.
    return step.result(f"tl.reshape({step.whole(x)}, {list(step.shape)})")


def _transpose(step: Equation, x: Value) -> Value:
    if not x.shape:
        return x
    order = list(step.params["permutation"])
    return step.result(f"tl.permute({x}, {order})", tuple(x.shape[axis] for axis in order))


def _reduce(template: str, step: Equation, x: Value) -> Value:
    text = step.whole(x).text
    for axis in sorted(step.params["axes"], reverse=True):
        text = template.format(text, axis)
    return step.result(step.narrowed(text))


def _cumsum(step: Equation, x: Value) -> Value:
    options = f"{step.params['axis']}, reverse={step.params['reverse']}"
    return step.result(step.narrowed(f"tl.cumsum({step.whole(x)}, {options})"))


def _dot(step: Equation, a: Value, b: Value) -> Value:
    """A product on the tensor cores, summed in float32.

    A float32 operand is split into three bfloat16 parts, which hold all its 24 bits. Of their nine
    products, the six that reach float32's precision are taken.
    """
    (left, right), (contracted, batched) = (
        map(step.shape_of, (0, 1)),
        step.params["dimension_numbers"],
    )
    if len(left) != 2 or len(right) != 2 or contracted != ((1,), (0,)) or any(batched):
        raise Untranslatable(f"it takes [m, k] by [k, n], got {list(left)} by {list(right)}")
    if min(*left, *right) < _LEAST_DOT_SIZE:
        raise Untranslatable(
            f"tensor cores need sizes of {_LEAST_DOT_SIZE}, got {list(left)} by {list(right)}"
        )
    if a.dtype != b.dtype or a.dtype not in (jnp.bfloat16, jnp.float16, jnp.float32):
        raise Untranslatable(f"it takes like floats of 16 or 32 bits, got {a.dtype} by {b.dtype}")
    precision = ', input_precision="bf16x6"' if a.dtype == _FLOAT32 else ""
    product = f"tl.dot({a.broadcast_to(left)}, {b.broadcast_to(right)}{precision})"
    return step.result(step.narrowed(product))


def _pointers(step: Equation, ref: Value, index: Sequence[Value], shape: tuple[int, ...]) -> str:
    """The addresses of a tile of this shape, in a row-major array."""
    sizes = step.shape_of(0)
    dtype = _INT64 if math.prod(sizes) >= 2**31 else _INT32
    terms = []
    for axis, i in enumerate(index):
        stride = math.prod(sizes[axis + 1 :])
        text = f"{i.as_tensor()}.to(tl.int64)" if dtype == _INT64 else i.text
        terms.append(Value(text if stride == 1 else f"{text} * {stride}", dtype, i.shape))
    terms.sort(key=lambda term: len(term.shape))  # Scalars are summed before they are broadcast.
    offsets = Value(f"({' + '.join(map(str, terms)) or 0})", dtype, _common_shape(terms))
    if offsets.shape == shape:
        return f"{ref} + {offsets}"
    return f"{ref} + {offsets} + tl.zeros({list(shape)}, tl.int32)"


def _load(step: Equation, ref: Value, *index: Value, options: str = "") -> Value:
    text = f"tl.load({_pointers(step, ref, index, step.shape)}{options})"
    return step.source.assign(text, step.dtype, step.shape)


def _masked_load(step: Equation, ref: Value, mask: Value, other: Value, *index: Value) -> Value:
    return _load(step, ref, *index, options=f", mask={mask}, other={other}")


def _store(step: Equation, ref: Value, tile: Value, *index: Value, options: str = "") -> None:
    step.source.line(f"tl.store({_pointers(step, ref, index, step.shape_of(1))}, {tile}{options})")


def _masked_store(step: Equation, ref: Value, tile: Value, mask: Value, *index: Value) -> None:
    _store(step, ref, tile, *index, options=f", mask={mask}")


_OPERATORS = {
    **{"add": "+", "sub": "-", "mul": "*", "and": "&", "or": "|", "xor": "^"},
    **{"eq": "==", "ne": "!=", "lt": "<", "le": "<=", "gt": ">", "ge": ">="},
}
_ELEMENTWISE = {name: f"{{0}} {symbol} {{1}}" for name, symbol in _OPERATORS.items()} | {
    "not": "~{0}",
    "abs": "tl.abs({0})",
    "max": "tl.maximum({0}, {1}, propagate_nan=tl.PropagateNan.ALL)",
    "min": "tl.minimum({0}, {1}, propagate_nan=tl.PropagateNan.ALL)",
    f"{PREFIX}fma": "tl.fma({0}, {1}, {2})",
}
_SPECIAL = {
    "ceil": "tl.ceil({0})",
    "exp": "libdevice.exp({0})",
    "exp2": _ptx("ex2.approx"),
    "log": "libdevice.log({0})",
    "log1p": "libdevice.log1p({0})",
    "log2": "libdevice.log2({0})",
    "logistic": _ptx("rcp.approx", "1 + " + _ptx("ex2.approx", f"{{0}} * {-math.log2(math.e)}")),
    "rsqrt": "tl.rsqrt({0})",
    f"{PREFIX}approximate_log2": _ptx("lg2.approx"),
}
_REDUCTIONS = {
    "reduce_sum": "tl.sum({0}, {1})",
    "reduce_max": "tl.reduce({0}, {1}, maximum)",
    "reduce_min": "tl.reduce({0}, {1}, minimum)",
}
RULES: dict[str, Translation] = {
    **{name: functools.partial(_elementwise, text) for name, text in _ELEMENTWISE.items()},
    **{name: functools.partial(_special, text) for name, text in _SPECIAL.items()},
    **{name: functools.partial(_reduce, text) for name, text in _REDUCTIONS.items()},
    "broadcast_in_dim": _broadcast_in_dim,
    "broadcast_to": _broadcast_to,
    "convert_element_type": _convert,
    "cumsum": _cumsum,
    "div": _divide,
    "dot_general": _dot,
    "integer_pow": _integer_pow,
    "iota": _iota,
    "neg": _negate,
    "program_id": lambda step: step.result(f"tl.program_id({step.params['axis']})"),
    "reshape": _reshape,
    "select_n": _select,
    "squeeze": _reshape,
    "transpose": _transpose,
    f"{PREFIX}barrier": lambda step, _: step.source.line("tl.debug_barrier()"),
    f"{PREFIX}load": _load,
    f"{PREFIX}masked_load": _masked_load,
    f"{PREFIX}masked_store": _masked_store,
    f"{PREFIX}store": _store,
}
