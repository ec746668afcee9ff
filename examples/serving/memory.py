"""Who holds which slots and pages: requests, and the prefix cache."""

import collections
from collections.abc import Iterable, Sequence
from typing import NamedTuple


class Allocator:
    """Numbers with reference counts, since requests share the slots and pages of a prefix.

    An evicted page, −1, has no holders.
    """

    def __init__(self, size: int) -> None:
        self.free = list(range(size))
        self._holders = [0] * size

    def take(self) -> int:
        number = self.free.pop()
        self._holders[number] = 1
        return number

    def share(self, numbers: Iterable[int]) -> None:
        for number in (x for x in numbers if x >= 0):
            self._holders[number] += 1

    def release(self, numbers: Iterable[int]) -> None:
        for number in (x for x in numbers if x >= 0):
            self._holders[number] -= 1
            if not self._holders[number]:
                self.free.append(number)


class Prefix(NamedTuple):
    """Whole blocks of tokens: their keys and values, and the recurrent states after them."""

    pages: tuple[int, ...]
    slot: int


class PrefixCache:
    """Nothing writes a cached slot or page, so any number of requests may resume from it."""

    def __init__(self, slots: Allocator, pages: Allocator, block: int) -> None:
        self._slots, self._pages, self._block = slots, pages, block
        self._entries: collections.OrderedDict[tuple[int, ...], Prefix] = collections.OrderedDict()

    def add(self, tokens: Sequence[int], prefix: Prefix) -> None:
        if self._entries.setdefault(tuple(tokens), prefix) is prefix:
            self._slots.share([prefix.slot])
            self._pages.share(prefix.pages)

    def longest(self, tokens: Sequence[int]) -> Prefix | None:
        """It leaves at least one token, whose logits the request needs."""
        for blocks in range((len(tokens) - 1) // self._block, 0, -1):
            if (key := tuple(tokens[: blocks * self._block])) in self._entries:
                self._entries.move_to_end(key)
                return self._entries[key]
        return None

    def evict(self) -> bool:
        """Drops the entry that was used longest ago, if there is any."""
        if not self._entries:
            return False
        _, prefix = self._entries.popitem(last=False)
        self._slots.release([prefix.slot])
        self._pages.release(prefix.pages)
        return True
