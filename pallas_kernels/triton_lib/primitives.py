"""The rules that write each primitive and intrinsic in Triton, unless it holds a jaxpr.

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

_FLOAT32, _INT32, _INT64 = np.dtype(np.float32), np.dtype(np.int32), np.dtype(np.int64)
_LEAST_DOT_SIZE = 16  # Tensor cores take no smaller dimension.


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
        """Returns an operand's shape in the jaxpr. Its `Value` may not be broadcast to it yet."""
        aval: Any = self.equation.invars[operand].aval
        return tuple(aval.shape)

    def whole(self, x: Value) -> Value:
        """Returns the first operand, `x`, with its broadcasts carried out."""
        return x.broadcast_to(self.shape_of(0))

    def result(self, text: str, shape: tuple[int, ...] | None = None) -> Value:
        """Assigns the expression to a variable of the result's dtype, and by default its shape."""
        return self.source.compute(text, self.dtype, self.shape if shape is None else shape)

    def narrowed(self, text: str) -> str:
        """Casts back the result of an operation that Triton may do in 32 bits."""
        is_narrow = self.dtype.itemsize < 4 and self.dtype != np.bool_
        return f"({text}).to({type_name(self.dtype)})" if is_narrow else text


# A rule takes an `Equation` and the operands, and returns the result if there is one.
Translation: TypeAlias = Callable[..., Value | None]


def _is_float(dtype: np.dtype) -> bool:
    return bool(jnp.issubdtype(dtype, jnp.floating))


def _common_shape(values: Sequence[Value]) -> tuple[int, ...]:
    return np.broadcast_shapes(*(x.shape for x in values))


def _elementwise(template: str, eqn: Equation, *operands: Value) -> Value:
    if eqn.params.get("out_dtype") is not None:
        raise Untranslatable("it takes no `out_dtype`; cast the operands")
    if all(x.is_number for x in operands):  # Python's arithmetic differs, as in -7 // 2.
        operands = operands[0].as_tensor(), *operands[1:]
    return eqn.result(eqn.narrowed(template.format(*operands)), _common_shape(operands))


def _special(template: str, eqn: Equation, x: Value) -> Value:
    """Writes a function that the GPU has for float32. 16-bit operands are widened for it."""
    if not _is_float(x.dtype) or x.dtype.itemsize > 4:
        raise Untranslatable(f"it takes floats of up to 32 bits, got {x.dtype.name}")
    wide = f"{x}.to(tl.float32)" if x.dtype != _FLOAT32 else x.as_tensor().text
    return eqn.result(eqn.narrowed(template.format(wide)), x.shape)


def _ptx(instruction: str, operand: str = "{0}", suffix: str = "ftz.f32") -> str:
    """Returns the template of one float32 instruction. libdevice would add several around it."""
    text = f'"{instruction}.{suffix} $0, $1;", "=f,f", [{operand}]'
    return f"tl.inline_asm_elementwise({text}, tl.float32, is_pure=True, pack=1)"


def _divide(eqn: Equation, a: Value, b: Value) -> Value:
    """Divides integers with `//`, which in Triton rounds towards zero, as `lax.div` does."""
    return _elementwise("{0} / {1}" if _is_float(eqn.dtype) else "{0} // {1}", eqn, a, b)


def _negate(eqn: Equation, x: Value) -> Value:
    """Multiplies by −1.

    Triton's `-x` is 0 − x, which costs an instruction and loses a zero's sign.
    """
    return _elementwise("{0} * -1", eqn, x)


def _integer_pow(eqn: Equation, x: Value) -> Value:
    if (power := eqn.params["y"]) == -1:
        return _special(_ptx("rcp.approx"), eqn, x)
    if power < 1:
        raise Untranslatable(f"the power must be -1 or positive, got {power}")
    return _elementwise(" * ".join(["{0}"] * power), eqn, x)


def _select(eqn: Equation, which: Value, *cases: Value) -> Value:
    if which.dtype != np.bool_ or len(cases) != 2:
        raise Untranslatable("it takes a boolean and two cases")
    return _elementwise("tl.where({0}, {2}, {1})", eqn, which, *cases)


def _convert(eqn: Equation, x: Value) -> Value:
    if x.dtype == eqn.dtype:
        return x
    if eqn.dtype == np.bool_:
        return _elementwise("{0} != 0", eqn, x)
    if eqn.dtype.itemsize == 1 and _is_float(eqn.dtype):
        raise Untranslatable("Triton saturates a cast to fp8, where JAX gives NaN")
    return eqn.result(f"{x.as_tensor()}.to({type_name(eqn.dtype)})", x.shape)


def _bitcast(eqn: Equation, x: Value) -> Value:
    if x.dtype.itemsize != eqn.dtype.itemsize:
        raise Untranslatable(f"it takes dtypes of one size, got {x.dtype} and {eqn.dtype}")
    return eqn.result(f"{x.as_tensor()}.to({type_name(eqn.dtype)}, bitcast=True)", x.shape)


def _place(x: Value, axes: Sequence[int], rank: int) -> Value:
    """Gives `x` this rank, with its own axes at these positions and a size of 1 at the others."""
    if list(axes) != sorted(axes):
        raise Untranslatable(f"it cannot reorder axes, as {tuple(axes)} does")
    if not x.shape or len(x.shape) == rank:
        return x
    sizes = dict(zip(axes, x.shape, strict=True))
    index = ", ".join(":" if axis in sizes else "None" for axis in range(rank))
    return Value(f"{x}[{index}]", x.dtype, tuple(sizes.get(axis, 1) for axis in range(rank)))


def _broadcast_in_dim(eqn: Equation, x: Value) -> Value:
    return _place(x, eqn.params["broadcast_dimensions"], len(eqn.shape))


def _broadcast_to(eqn: Equation, x: Value) -> Value:
    rank = len(eqn.shape)
    return _place(x, range(rank - len(x.shape), rank), rank)


def _iota(eqn: Equation) -> Value:
    axis = eqn.params["dimension"]
    size = eqn.shape[axis]
    counted = eqn.source.compute(f"tl.arange(0, {size})", _INT32, (size,))
    return _place(_convert(eqn, counted), [axis], len(eqn.shape))


def _reshape(eqn: Equation, x: Value) -> Value:
    if not x.shape:
        return x
    if eqn.params.get("dimensions") and eqn.equation.primitive.name == "reshape":
        raise Untranslatable("it cannot reorder axes")
    given = [size for size in eqn.shape_of(0) if size > 1]
    axes = [axis for axis, size in enumerate(eqn.shape) if size > 1]
    if len(given) == len(x.shape) and given == [eqn.shape[axis] for axis in axes]:
        return _place(x, axes, len(eqn.shape))  # New axes of size 1 keep the tile's layout.
    return eqn.result(f"tl.reshape({eqn.whole(x)}, {list(eqn.shape)})")


def _transpose(eqn: Equation, x: Value) -> Value:
    if not x.shape:
        return x
    order = list(eqn.params["permutation"])
    return eqn.result(f"tl.permute({x}, {order})", tuple(x.shape[axis] for axis in order))


def _reduce(template: str, eqn: Equation, x: Value) -> Value:
    text = eqn.whole(x).text
    for axis in sorted(eqn.params["axes"], reverse=True):
        text = template.format(text, axis)
    return eqn.result(eqn.narrowed(text))


def _cumsum(eqn: Equation, x: Value) -> Value:
    options = f"{eqn.params['axis']}, reverse={eqn.params['reverse']}"
    return eqn.result(eqn.narrowed(f"tl.cumsum({eqn.whole(x)}, {options})"))


def _dot(eqn: Equation, a: Value, b: Value) -> Value:
    """Writes a product on the tensor cores, summed in float32.

    A float32 operand is split into three bfloat16 parts, which hold all its 24 bits. Of their nine
    products, the six that reach float32's precision are taken.
    """
    left, right = eqn.shape_of(0), eqn.shape_of(1)
    contracted, batched = eqn.params["dimension_numbers"]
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
    return eqn.result(eqn.narrowed(product))


def _pointers(eqn: Equation, ref: Value, index: Sequence[Value], shape: tuple[int, ...]) -> str:
    """Writes the addresses of a tile of this shape in a row-major array, in 64 bits if needed."""
    sizes = eqn.shape_of(0)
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


def _load(eqn: Equation, ref: Value, *index: Value, options: str = "") -> Value:
    text = f"tl.load({_pointers(eqn, ref, index, eqn.shape)}{options})"
    return eqn.source.assign(text, eqn.dtype, eqn.shape)


def _masked_load(eqn: Equation, ref: Value, mask: Value, other: Value, *index: Value) -> Value:
    return _load(eqn, ref, *index, options=f", mask={mask}, other={other}")


def _store(eqn: Equation, ref: Value, tile: Value, *index: Value, options: str = "") -> None:
    eqn.source.line(f"tl.store({_pointers(eqn, ref, index, eqn.shape_of(1))}, {tile}{options})")


def _masked_store(eqn: Equation, ref: Value, tile: Value, mask: Value, *index: Value) -> None:
    _store(eqn, ref, tile, *index, options=f", mask={mask}")


_OPERATORS = {
    **{"add": "+", "sub": "-", "mul": "*", "and": "&", "or": "|", "xor": "^"},
    **{"eq": "==", "ne": "!=", "lt": "<", "le": "<=", "gt": ">", "ge": ">="},
}
_ELEMENTWISE = {name: f"{{0}} {symbol} {{1}}" for name, symbol in _OPERATORS.items()} | {
    "not": "~{0}",
    "shift_right_arithmetic": "{0} >> {1}",
    "abs": "tl.abs({0})",
    "max": "tl.maximum({0}, {1}, propagate_nan=tl.PropagateNan.ALL)",
    "min": "tl.minimum({0}, {1}, propagate_nan=tl.PropagateNan.ALL)",
    f"{PREFIX}fma": "tl.fma({0}, {1}, {2})",
    f"{PREFIX}relu": "tl.maximum({0}, 0.0, propagate_nan=tl.PropagateNan.ALL)",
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
    "tanh": "libdevice.tanh({0})",
    f"{PREFIX}approximate_log2": _ptx("lg2.approx"),
    f"{PREFIX}approximate_tanh": _ptx("tanh.approx", suffix="f32"),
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
    "bitcast_convert_type": _bitcast,
    "broadcast_in_dim": _broadcast_in_dim,
    "broadcast_to": _broadcast_to,
    "convert_element_type": _convert,
    "cumsum": _cumsum,
    "div": _divide,
    "dot_general": _dot,
    "integer_pow": _integer_pow,
    "iota": _iota,
    "neg": _negate,
    "program_id": lambda eqn: eqn.result(f"tl.program_id({eqn.params['axis']})"),
    "reshape": _reshape,
    "select_n": _select,
    "squeeze": _reshape,
    "transpose": _transpose,
    f"{PREFIX}barrier": lambda eqn, _: eqn.source.line("tl.debug_barrier()"),
    f"{PREFIX}load": _load,
    f"{PREFIX}masked_load": _masked_load,
    f"{PREFIX}masked_store": _masked_store,
    f"{PREFIX}store": _store,
}
