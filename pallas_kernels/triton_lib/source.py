"""Triton source under construction, and the values that it names."""

import collections
import contextlib
import dataclasses
import itertools
import math
from collections.abc import Iterator

import jax.numpy as jnp
import numpy as np

# Triton's names for the dtypes that it has.
_RENAMED = {"bool": "int1", "float8_e4m3fn": "float8e4nv"}
_SAME_NAME = (
    *("bfloat16", "float16", "float32", "float64"),
    *(f"{kind}{bits}" for kind in ("int", "uint") for bits in (8, 16, 32, 64)),
)


class Untranslatable(Exception):
    """Says what the writer lacks. The writer adds the primitive and the kernel's line."""


def type_name(dtype: np.dtype) -> str:
    """Returns Triton's name for a dtype."""
    if dtype.name not in (*_RENAMED, *_SAME_NAME):
        raise Untranslatable(f"Triton has no {dtype.name}")
    return f"tl.{_RENAMED.get(dtype.name, dtype.name)}"


@dataclasses.dataclass(frozen=True)
class Value:
    """A jaxpr's value, as an expression that costs nothing to repeat.

    Attributes:
        text: The expression, in Triton.
        shape: The shape of the expression. Broadcasts are left to Triton for as long as possible,
            so this may be `()`, or have a 1 where the jaxpr's shape does not.
        is_number: Whether the text is a Python number, which takes the type of the tensor it meets.
    """

    text: str
    dtype: np.dtype
    shape: tuple[int, ...] = ()
    is_number: bool = False

    @classmethod
    def constant(cls, value: object, dtype: np.dtype) -> "Value":
        """Writes a literal as a Python number, or as a tensor if Triton would mistake its type."""
        number = np.asarray(value).astype(dtype).item()
        text = repr(number) if math.isfinite(number) else f'float("{number}")'
        # Triton would read a Python float below float32's normal range as a float64.
        is_plain = dtype == jnp.int32 or (dtype == jnp.float32 and not 0 < abs(number) < 2**-126)
        plain = cls(text, dtype, is_number=True)
        return plain if is_plain else plain.as_tensor()

    def __str__(self) -> str:
        return self.text

    def as_tensor(self) -> "Value":
        """Returns the value as a Triton tensor, which has methods and Triton's own arithmetic."""
        if not self.is_number:
            return self
        return Value(f"tl.full([], {self}, {type_name(self.dtype)})", self.dtype)

    def broadcast_to(self, shape: tuple[int, ...]) -> "Value":
        """Returns the value as a tensor of exactly this shape."""
        if self.shape == shape:
            return self.as_tensor()
        if self.is_number:
            text = f"tl.full({list(shape)}, {self}, {type_name(self.dtype)})"
        else:
            text = f"tl.broadcast_to({self}, {list(shape)})"
        return Value(text, self.dtype, shape)


class SourceFile:
    """The body of a Triton function, to which statements are added in order."""

    def __init__(self) -> None:
        self.lines: list[str] = []
        self.origin = ""  # The line of the Pallas kernel that is being translated.
        self._last_origin = ""
        self._depth = 1
        self._numbers = itertools.count()
        self._computed: collections.ChainMap[str, str] = collections.ChainMap()

    def line(self, text: str) -> None:
        """Adds a statement, below a comment if it comes from another line of the kernel."""
        indent = "    " * self._depth
        if self.origin != self._last_origin:
            self._last_origin = self.origin
            self.lines.append(f"{indent}# {self.origin}")
        self.lines.append(indent + text)

    def new_name(self, prefix: str = "v") -> str:
        return f"{prefix}{next(self._numbers)}"

    def assign(self, text: str, dtype: np.dtype, shape: tuple[int, ...]) -> Value:
        """Evaluates an expression here, into a new variable."""
        name = self.new_name()
        self.line(f"{name} = {text}")
        return Value(name, dtype, shape)

    def compute(self, text: str, dtype: np.dtype, shape: tuple[int, ...]) -> Value:
        """Assigns an expression that reads no memory, or reuses a variable in scope that has it."""
        if text not in self._computed:
            self._computed[text] = self.assign(text, dtype, shape).text
        return Value(self._computed[text], dtype, shape)

    @contextlib.contextmanager
    def block(self, head: str) -> Iterator[None]:
        """Opens the body of a loop or a branch. What it computes is not reused outside."""
        self.line(head)
        self._depth += 1
        self._computed = self._computed.new_child()
        length = len(self.lines)
        yield
        if len(self.lines) == length:
            self.line("pass")
        self._depth -= 1
        self._computed = self._computed.parents
