"""A program written against the recorded API keeps working."""

import ast
import json

import pytest

from tests import signatures

RECORDED = json.loads(signatures.RECORD.read_text(encoding="utf-8"))


def parse(text):
    """The positional names; and for each name, its default or None."""
    text = text.replace("<class ", "(").replace("'>", "')")
    found = ast.parse(f"def f{text}: ...").body[0].args
    positional = [x.arg for x in (*found.posonlyargs, *found.args)]
    defaults = [None] * (len(positional) - len(found.defaults)) + found.defaults + found.kw_defaults
    names = [*positional, *(x.arg for x in found.kwonlyargs)]
    values = {name: x and ast.unparse(x) for name, x in zip(names, defaults, strict=True)}
    return positional, values | {f"*{x.arg}": "()" for x in (found.vararg, found.kwarg) if x}


def breaks(old, new):
    (old_order, old), (new_order, new) = parse(old), parse(new)
    return (
        new_order[: len(old_order)] != old_order
        or any(name not in new or value not in (None, new[name]) for name, value in old.items())
        or any(value is None for name, value in new.items() if name not in old)
    )


@pytest.mark.parametrize(
    ("new", "is_break"),
    [
        ("(x, y, z=0, *, a=1, b=2)", False),
        ("(x, y=0, *, a=1)", False),
        ("(y, x, *, a=1)", True),
        ("(x, *, y, a=1)", True),
        ("(x, y, *, a=2)", True),
        ("(x, y, *, a)", True),
        ("(x, y)", True),
        ("(x, y, *, a=1, b)", True),
    ],
)
def test_what_counts_as_a_break(new, is_break):
    assert breaks("(x, y, *, a=1)", new) == is_break


def test_nothing_recorded_is_gone_or_broken():
    current = signatures.describe()
    assert [name for name in RECORDED if name not in current] == []
    assert [name for name, old in RECORDED.items() if old and breaks(old, current[name])] == []


def test_all_that_is_public_is_recorded():
    assert signatures.describe() == RECORDED, "if nothing breaks, run `python -m tests.signatures`"
