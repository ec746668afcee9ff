"""Fills shared text into docstrings, so that `help()` shows every parameter in place."""

import collections
import inspect
import re
import textwrap
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

_Documented = TypeVar("_Documented", bound=Callable[..., Any])


def documented(*fragments: Mapping[str, str], **own: str) -> Callable[[_Documented], _Documented]:
    """Makes a decorator that replaces each `$name` in a docstring with the text of that name.

    The text takes the indentation of its line, and may itself hold names. They are looked up in
    `own`, and then in each of `fragments`. An unknown name raises `KeyError` at import.
    """
    texts = collections.ChainMap(own, *map(dict, fragments))

    def expand(text: str) -> str:
        return "\n".join(map(expand_line, text.split("\n")))

    def expand_line(line: str) -> str:
        newline = "\n" + line[: len(line) - len(line.lstrip())]
        return re.sub(
            r"\$(\w+)",
            lambda name: expand(textwrap.dedent(texts[name[1]]).strip()).replace("\n", newline),
            line,
        )

    def decorate(target: _Documented) -> _Documented:
        if target.__doc__:  # `python -OO` removes docstrings.
            target.__doc__ = expand(inspect.cleandoc(target.__doc__))
        return target

    return decorate
