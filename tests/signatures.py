"""The public API as plain data. `python -m tests.signatures` records it in `signatures.json`."""

import dataclasses
import inspect
import json
import typing
from pathlib import Path

import recurrent_jax as rj

RECORD = Path(__file__).with_name("signatures.json")


def parameters(function):
    """Each as `name` or `name=default`, with Python's own `/` and `*` between the kinds."""
    signature = inspect.signature(function)
    bare = [p.replace(annotation=p.empty) for p in signature.parameters.values()]
    return str(signature.replace(parameters=bare, return_annotation=signature.empty))


def describe():
    found = {}
    for module in (rj, rj.layers):
        for name in module.__all__:
            value, path = getattr(module, name), f"{module.__name__}.{name}"
            found[path] = parameters(value) if inspect.isfunction(value) else None
            if isinstance(value, int):
                found[f"{path} == {value}"] = None
            found |= {f"{path}[{choice!r}]": None for choice in typing.get_args(value)}
            if inspect.isclass(value) and not issubclass(value, Warning):
                found |= describe_class(path, value)
    return found


def describe_class(path, kind):
    """A class with private fields is made only by the library, so its constructor is not API."""
    fields = [f.name for f in dataclasses.fields(kind)] if dataclasses.is_dataclass(kind) else []
    found = {} if any(name.startswith("_") for name in fields) else {path: parameters(kind)}
    for name in sorted({*fields, *dir(kind)}):
        if not name.startswith("_"):
            member = getattr(kind, name, None)
            found[f"{path}.{name}"] = parameters(member) if inspect.isfunction(member) else None
    if issubclass(kind, tuple):  # It may be unpacked, so it cannot grow.
        found[f"len({path}) == {len(kind._fields)}"] = None
    return found


if __name__ == "__main__":
    RECORD.write_text(json.dumps(describe(), indent=0) + "\n", encoding="utf-8")
