"""Reads `config.json`, and keeps track of its entries so that none is silently ignored."""

from collections.abc import Callable, Collection, Mapping
from typing import Any

from recurrent_jax.layers.loading.harmless import is_harmless
from recurrent_jax.ops.checks import flag, number, one_of, positive
from recurrent_jax.plans.metadata import integer

_REQUIRED: Any = object()
# Other spellings that mean the same.
_SYNONYMS = {
    "swish": "silu",
    "mamba": "linear_attention",
    "attention": "full_attention",
    "deepseek_sparse_attention": "indexed_attention",
}


class Options:
    """One JSON object. A null entry counts as absent; `is_null` tells where the two differ."""

    def __init__(self, entries: Any, where: str = "config.json's ") -> None:
        if not isinstance(entries, Mapping):
            raise TypeError(f"{where.rstrip('. ')} must be a JSON object, got {entries!r}")
        self._entries, self._where = entries, where
        self._read: set[str] = set()
        self._children: dict[str, Options] = {}

    def __contains__(self, key: str) -> bool:
        return self._entries.get(key) is not None

    def has(self, key: str) -> bool:
        """Says whether the entry is there, even as a null."""
        return key in self._entries

    def is_null(self, key: str) -> bool:
        return self.has(key) and key not in self

    def not_null(self, key: str) -> None:
        if self.is_null(key):
            raise ValueError(f"{self.name(key)} must not be null: give it a value, or leave it out")

    def name(self, key: str) -> str:
        return f"{self._where}{key}"

    def get(
        self, key: str, default: Any = _REQUIRED, check: Callable[[str, Any], Any] | None = None
    ) -> Any:
        self.skip(key)
        if key in self:
            return check(self.name(key), self._entries[key]) if check else self._entries[key]
        if default is _REQUIRED:
            raise ValueError(f"{self.name(key)} is missing")
        return default

    def size(self, key: str, default: Any = _REQUIRED) -> Any:
        return self.get(key, default, lambda name, value: integer(name, value, 1))

    def count(self, key: str, default: int) -> Any:
        return self.get(key, default, lambda name, value: integer(name, value, 0))

    def word(self, key: str, choices: Collection[str], default: str) -> Any:
        return self.get(key, default, lambda name, value: one_of(name, value, choices))

    def factor(self, key: str) -> Any:
        """Reads a multiplier of either sign, which is 1 if it is absent."""
        return self.get(key, 1, number)

    def number(self, key: str, default: Any = _REQUIRED) -> Any:
        return self.get(key, default, positive)

    def flag(self, key: str, default: bool) -> Any:
        return self.get(key, default, flag)

    def items(self, key: str, default: Any = _REQUIRED) -> Any:
        if not isinstance(value := self.get(key, default), list) and key in self:
            raise TypeError(f"{self.name(key)} must be a list, got {value!r}")
        return value

    def layer_type(self, index: int, kinds: Collection[str], default: Any = _REQUIRED) -> str:
        """Reads one layer's entry of `layer_types`."""
        if "layer_types" not in self:
            return str(self.get("layer_types", default))
        given, count = self.items("layer_types"), self.size("num_hidden_layers")
        if len(given) != count:
            raise ValueError(f"{self.name('layer_types')} has {len(given)} entries, not {count}")
        return str(one_of(self.name(f"layer_types[{index}]"), _usual(given[index]), kinds))

    def child(self, key: str) -> "Options":
        """Returns a nested object, which is empty if it is absent."""
        if key not in self._children:
            self._children[key] = Options(self.get(key, {}), f"{self.name(key)}.")
        return self._children[key]

    def fixed(self, **implemented: Any) -> None:
        """Refuses these options unless they are absent or have the given values."""
        for key, only in implemented.items():
            if _usual(value := self.get(key, only)) != only:
                raise NotImplementedError(
                    f"{self.name(key)} is {value!r}, and only {only!r} is implemented"
                )

    def skip(self, *keys: str) -> None:
        self._read.update(keys)

    def check_all_read(self) -> None:
        if unread := self._unread():
            raise NotImplementedError(
                f"not implemented, and could change what a layer computes: {', '.join(unread)}"
            )

    def _unread(self) -> list[str]:
        own = [key for key in self._entries if key in self and key not in self._read]
        nested = [name for child in self._children.values() for name in child._unread()]
        return [self.name(key) for key in own if not is_harmless(key, self._entries[key])] + nested


def _usual(value: Any) -> Any:
    return _SYNONYMS.get(value, value) if isinstance(value, str) else value
