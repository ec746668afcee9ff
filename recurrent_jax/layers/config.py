"""Checks a config's fields against their annotations."""

import dataclasses
from typing import get_args

from recurrent_jax.ops.checks import flag, positive
from recurrent_jax.plans.metadata import integer


@dataclasses.dataclass(frozen=True, kw_only=True)
class Config:
    """The base of all configs. Integers and floats must be positive; subclasses check tuples."""

    def __post_init__(self) -> None:
        for field in dataclasses.fields(self):
            value, name = getattr(self, field.name), self._name(field.name)
            kinds = get_args(field.type) or (field.type,)
            if "tuple" in str(field.type) or (value is None and type(None) in kinds):
                continue
            if bool in kinds:
                value = flag(name, value)
            elif int in kinds:
                value = integer(name, value, 1)
            elif float in kinds:
                value = positive(name, value)
            elif not isinstance(value, kinds[0]):
                raise TypeError(f"{name} must be a {kinds[0].__name__} or None, got {value!r}")
            object.__setattr__(self, field.name, value)

    def _name(self, field: str) -> str:
        return f"{type(self).__name__}.{field}"

    def _check_divides(self, part: str, whole: str) -> None:
        a, b = getattr(self, part), getattr(self, whole)
        if b % a:
            raise ValueError(f"{self._name(part)} must divide {whole}={b}, got {a}")
