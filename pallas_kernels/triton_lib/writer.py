"""Writes a Pallas kernel's jaxpr out as the source of a Triton kernel."""

import math
import re
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from jax.extend import core, source_info_util

from pallas_kernels.triton_lib.primitives import PRELUDE, RULES, Equation
from pallas_kernels.triton_lib.source import SourceFile, Untranslatable, Value, type_name

_MOST_ELEMENTS = 2**20  # Triton's limit for a tile.
# Primitives that only call a jaxpr, and the parameter that holds it.
_CALLS = {"jit": "jaxpr", "custom_jvp_call": "call_jaxpr", "closed_call": "call_jaxpr"}


def write(name: str, jaxpr: Any, refs: Sequence[str], parameters: Sequence[str]) -> str:
    """Returns the source of a module that defines the Triton kernel `name`.

    Args:
        name: The kernel's name.
        jaxpr: The body of a `pallas_call` whose refs are whole arrays.
        refs: The parameter that each of the jaxpr's refs stands for.
        parameters: The kernel's parameters, in order.

    Raises:
        NotImplementedError: For a primitive, shape or dtype that has no translation.
    """
    writer = _Writer(name)
    pointers = (Value(ref, x.aval.dtype) for ref, x in zip(refs, jaxpr.invars, strict=True))
    writer.run(jaxpr, list(pointers))
    signature = "".join(f"    {parameter},\n" for parameter in parameters)
    body = "\n".join(writer.source.lines or ["    pass"])
    return f"{PRELUDE}\n\n@triton.jit\ndef {name}(\n{signature}):\n{body}\n"


class _Writer:
    """Walks a jaxpr. It writes control flow itself, and leaves the rest to `primitives.RULES`."""

    def __init__(self, kernel: str) -> None:
        self.kernel = kernel
        self.source = SourceFile()

    def run(self, jaxpr: Any, operands: Sequence[Value], *, inlined: bool = False) -> list[Value]:
        """Writes a jaxpr's equations, and returns its results.

        An `inlined` one is blamed on its caller's line: JAX reuses it, with its first caller's.
        """
        values = dict(zip(jaxpr.invars, operands, strict=True))
        for equation in jaxpr.eqns:
            if not inlined:
                self.source.origin = _origin(equation) or self.source.origin
            try:
                results = self._equation(equation, [_read(values, x) for x in equation.invars])
            except Untranslatable as reason:
                raise NotImplementedError(
                    f"kernel {self.kernel}: cannot write `{_name(equation)}` in Triton, "
                    f"at {self.source.origin}: {reason}"
                ) from None
            values.update(zip(equation.outvars, results, strict=True))
        return [_read(values, x) for x in jaxpr.outvars]

    def _equation(self, equation: core.JaxprEqn, operands: list[Value]) -> list[Value]:
        for result in equation.outvars:
            _check_tile(result.aval)
        if rule := RULES.get(_name(equation)):
            value = rule(Equation(self.source, equation), *operands)
            return [] if value is None else [value]
        match equation.primitive.name:
            case "optimization_barrier":  # Triton keeps the casts that XLA would drop.
                return operands
            case "reshard":  # Under a mesh, JAX uses it to make the types of operands agree.
                return operands
            case "cond":
                return self._cond(equation, operands)
            case "while":
                return self._while(equation, operands)
            case "scan":
                return self._scan(equation, operands)
            case name if name in _CALLS:
                return self.run(_body(equation, _CALLS[name]), operands, inlined=True)
        raise Untranslatable("it has no rule in `pallas_kernels.triton_lib.primitives`")

    def _cond(self, equation: core.JaxprEqn, operands: list[Value]) -> list[Value]:
        index, *operands = operands
        branches = equation.params["branches"]
        if len(branches) != 2:
            raise Untranslatable(f"it takes two branches, got {len(branches)}")
        if_false, if_true = branches
        results = [self._variable(x.aval) for x in equation.outvars]
        with self.source.block(f"if {index.as_tensor()} != 0:"):
            self._update(results, self.run(_closed(if_true), operands))
        if results or if_false.eqns:
            with self.source.block("else:"):
                self._update(results, self.run(_closed(if_false), operands))
        return results

    def _while(self, equation: core.JaxprEqn, operands: list[Value]) -> list[Value]:
        """Writes a loop. A `fori_loop` becomes a `for`, the only loop that Triton pipelines."""
        test, body = _body(equation, "cond_jaxpr"), _body(equation, "body_jaxpr")
        test_end = equation.params["cond_nconsts"]
        body_end = test_end + equation.params["body_nconsts"]
        test_constants = operands[:test_end]
        constants = operands[test_end:body_end]
        initial = operands[body_end:]
        if counted := _find_counter(test, body, len(initial)):
            counter, bound = counted
            end = _read(dict(zip(test.invars, test_constants + initial, strict=True)), bound)
            return self._for(body, constants, initial, counter, end)
        carry = self._carry(body, initial)
        (starts,) = self.run(test, test_constants + initial)
        running = self.source.assign(starts.text, np.dtype(bool), ())
        with self.source.block(f"while {running}:"):
            following = self.run(body, constants + carry)
            again = self.run(test, test_constants + following)
            self._update([running, *carry], again + following)
        return carry

    def _scan(self, equation: core.JaxprEqn, operands: list[Value]) -> list[Value]:
        """Writes a `fori_loop` with static bounds, which JAX traces as a scan of no arrays."""
        body: Any = _body(equation, "jaxpr")
        outer: Any = (*equation.invars, *equation.outvars)
        inner = (*body.invars, *body.outvars)
        if any(a.aval.shape != b.aval.shape for a, b in zip(outer, inner, strict=True)):
            raise Untranslatable("it takes a carry, and no arrays to slice or stack")
        constant_count = len(operands) - len(equation.outvars)
        carry = self._carry(body, operands[constant_count:])
        with self.source.block(f"for _ in range({equation.params['length']}):"):
            self._update(carry, self.run(body, operands[:constant_count] + carry))
        return carry

    def _for(
        self, body: Any, constants: list[Value], initial: list[Value], counter: int, end: Value
    ) -> list[Value]:
        """Writes a loop that counts the carry's element `counter` up to `end`."""
        first = initial[counter]
        index = Value(self.source.new_name("i"), first.dtype)
        carry = self._carry(body, initial, skip=counter)
        carry[counter] = index
        with self.source.block(f"for {index} in range({first.as_tensor()}, {end}):"):
            following = self.run(body, constants + carry)
            following[counter] = index
            self._update(carry, following)
        carry[counter] = Value(f"tl.maximum({first.as_tensor()}, {end})", first.dtype)
        return carry

    def _carry(self, body: Any, initial: list[Value], skip: int | None = None) -> list[Value]:
        """Makes a variable for each value that a loop changes. The others stand for themselves."""
        carry = list(initial)
        for n, (before, after) in enumerate(_carried(body, len(initial))):
            if after is not before and n != skip:
                carry[n] = self._variable(before.aval)
                # Triton takes a variable for unchanged if one turn leaves it the same object. That
                # would lose one that is assigned another, if the two started as one.
                self.source.line(f"{carry[n]} = copy({initial[n].broadcast_to(carry[n].shape)})")
        return carry

    def _variable(self, aval: Any) -> Value:
        return Value(self.source.new_name(), np.dtype(aval.dtype), tuple(aval.shape))

    def _update(self, variables: Sequence[Value], values: Sequence[Value]) -> None:
        """Assigns them all at once, since one variable's new value may be another's old one."""
        changed = [(x, y) for x, y in zip(variables, values, strict=True) if x != y]
        if changed:
            targets = ", ".join(x.text for x, _ in changed)
            sources = ", ".join(y.broadcast_to(x.shape).text for x, y in changed)
            self.source.line(f"{targets} = {sources}")


def _name(equation: core.JaxprEqn) -> str:
    """Returns the name of the intrinsic that an equation calls, or else of its primitive."""
    called = equation.params["name"] if equation.primitive.name == "jit" else None
    return str(called) if called in RULES and "." in str(called) else equation.primitive.name


def _origin(equation: core.JaxprEqn) -> str | None:
    """Returns the folder, file and line that an equation was traced from, unless it is JAX's."""
    summary = source_info_util.summarize(equation.source_info)
    found = re.search(r"(?:[^/\\]+[/\\])?[^/\\]+?:\d+(?=(?::\d+)? \()", summary)
    return found[0] if found else None


def _read(values: Mapping[Any, Value], atom: Any) -> Value:
    if not isinstance(atom, core.Literal):
        return values[atom]
    if np.ndim(atom.val):
        raise Untranslatable("a constant array must be one of the kernel's inputs")
    return Value.constant(atom.val, np.dtype(atom.aval.dtype))  # type: ignore[attr-defined]


def _body(equation: core.JaxprEqn, parameter: str) -> Any:
    return _closed(equation.params[parameter])


def _closed(jaxpr: Any) -> Any:
    """Unwraps a closed jaxpr, which must have captured no arrays."""
    if getattr(jaxpr, "consts", None):
        raise Untranslatable("a constant array must be one of the kernel's inputs")
    return getattr(jaxpr, "jaxpr", jaxpr)


def _check_tile(aval: Any) -> None:
    type_name(np.dtype(aval.dtype))
    if any(size < 1 or size & (size - 1) for size in aval.shape):
        raise Untranslatable(f"a tile's sizes must be powers of two, got {list(aval.shape)}")
    if math.prod(aval.shape) > _MOST_ELEMENTS:
        raise Untranslatable(
            f"a tile has at most {_MOST_ELEMENTS} elements, got {list(aval.shape)}"
        )


def _carried(body: Any, count: int) -> list[tuple[Any, Any]]:
    """Pairs each carried variable, as a loop's body takes it, with what the body returns for it."""
    return list(zip(body.invars[len(body.invars) - count :], body.outvars, strict=True))


def _find_counter(test: Any, body: Any, count: int) -> tuple[int, Any] | None:
    """Recognises a loop that adds 1 to a counter for as long as it is below a fixed bound.

    Returns:
        The counter's place in the carry, and the bound as `test` names it; or None for other loops.
    """
    if [x.primitive.name for x in test.eqns] != ["lt"] or test.outvars != test.eqns[0].outvars:
        return None
    counter, bound = test.eqns[0].invars
    places = {id(x): n for n, x in enumerate(test.invars[len(test.invars) - count :])}
    carried = _carried(body, count)
    if id(counter) not in places or not np.issubdtype(counter.aval.dtype, np.integer):
        return None
    if id(bound) in places:
        before, after = carried[places[id(bound)]]
        if before is not after:
            return None
    before, after = carried[places[id(counter)]]
    for equation in body.eqns:
        if equation.primitive.name == "add" and equation.outvars[0] is after:
            left, right = equation.invars
            if left is before and isinstance(right, core.Literal) and right.val == 1:
                return places[id(counter)], bound
    return None
