"""Checks a config's fields against their annotations."""

import dataclasses
import inspect
from types import UnionType
from typing import Any, Literal, Union, get_args, get_origin

from recurrent_jax.ops.checks import flag, number, one_of, positive
from recurrent_jax.plans.metadata import integer

SIGNED = {"signed": True}  # The metadata of a float field that need not be positive.


@dataclasses.dataclass(frozen=True, kw_only=True)
class Config:
    """The base of all configs. Integers and floats must be positive; subclasses check tuples.

    The fields that a user's own subclass adds may mean anything, and are not checked.
    """

    def __post_init__(self) -> None:
        ours = (
            kind for kind in type(self).__mro__ if kind.__module__.startswith(f"{__package__}.")
        )
        declared = {name: x for kind in ours for name, x in inspect.get_annotations(kind).items()}
        for field in dataclasses.fields(self):
            if field.name in declared:
                value = self._checked_field(field, declared[field.name])
                object.__setattr__(self, field.name, value)

    def _checked_field(self, field: dataclasses.Field[Any], annotation: Any) -> Any:
        value, name = getattr(self, field.name), self._name(field.name)
        is_union = get_origin(annotation) in (Union, UnionType)
        kinds = get_args(annotation) if is_union else (annotation,)
        words = [word for kind in kinds if get_origin(kind) is Literal for word in get_args(kind)]
        is_tuple = any(get_origin(kind) is tuple for kind in kinds)
        if is_tuple or (value is None and type(None) in kinds):
            return value
        if words and isinstance(value, str):
            return one_of(name, value, [False, True, *words])
        if bool in kinds:
            return flag(name, value)
        if int in kinds:
            return integer(name, value, 1)
        if float in kinds:
            return number(name, value) if field.metadata == SIGNED else positive(name, value)
        if not isinstance(value, kinds[0]):
            raise TypeError(f"{name} must be a {kinds[0].__name__} or None, got {value!r}")
        return value

    def _name(self, field: str) -> str:
        return f"{type(self).__name__}.{field}"

    def _check_divides(self, part: str, whole: str) -> None:
        a, b = getattr(self, part), getattr(self, whole)
        if b % a:
            raise ValueError(f"{self._name(part)} must divide {whole}={b}, got {a}")

    def _check_choice(self, field: str, *choices: str) -> None:
        """Checks a field that is True for all of `choices`, False for none, or names some."""
        value, name = getattr(self, field), self._name(field)
        if isinstance(value, str):
            raise TypeError(f"{name} must be True, False or a tuple of names, got {value!r}")
        if isinstance(value, tuple | list):
            given = {one_of(f"each of {name}", entry, choices) for entry in value}
            value = tuple(choice for choice in choices if choice in given)
            value = value if 0 < len(value) < len(choices) else bool(value)
        else:
            value = flag(name, value)
        object.__setattr__(self, field, value)


def is_chosen(name: str, choice: bool | tuple[str, ...]) -> bool:
    """Reads a field that `Config._check_choice` has checked."""
    return choice if isinstance(choice, bool) else name in choice
