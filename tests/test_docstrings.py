"""`help()` describes every public parameter, and its examples are true."""

import dataclasses
import doctest
import inspect
import re

import jax
import jax.numpy as jnp
import pytest
from jaxtyping import Float

import recurrent_jax as rj
from recurrent_jax.plans.docstrings import documented
from tests.layers.small import LAYERS


def public():
    """Yields each public function, class, method and property, with its name."""
    for module in (rj, rj.layers):
        for name in module.__all__:
            value = getattr(module, name)
            if inspect.isfunction(value) or inspect.isclass(value):
                yield name, value
            if inspect.isclass(value):
                for member, x in inspect.getmembers(value):
                    if (inspect.isfunction(x) or isinstance(x, property)) and member[0] != "_":
                        yield f"{name}.{member}", x


PUBLIC = dict(public())
EXAMPLES = {name: x.__doc__ for name, x in PUBLIC.items() if ">>>" in (x.__doc__ or "")}


def entries(target, section):
    """The text of each entry of a docstring's section, by name. An entry may have several names."""
    body = re.search(rf"^{section}:\n((?:    .*\n?)*)", inspect.getdoc(target), re.MULTILINE)
    found = re.findall(
        r"^    (\S[\w, ]*): (.*(?:\n {8}.*)*)", body[1] if body else "", re.MULTILINE
    )
    return {name.lstrip("*"): text for names, text in found for name in names.split(", ")}


def gaps(target):
    """Lists what is missing from a docstring, or is stale."""
    text = inspect.getdoc(target)
    if not text:
        return ["no docstring"]
    found = [f"{name} is not filled in" for name in re.findall(r"\$\w+", text)]
    if isinstance(target, property) or target is rj.FallbackWarning:
        return found
    described = entries(target, "Args") or entries(target, "Attributes")
    signature = inspect.signature(target).parameters
    parameters = {n: p for n, p in signature.items() if n != "self" and n[0] != "_"}
    found += [f"{name} is not a parameter" for name in described if name not in parameters]
    for name, parameter in parameters.items():
        entry = described.get(name)
        if entry is None:
            found.append(f"{name} is not described")
        elif (
            re.search(r"(Float|Int)\[[\w.]+, '[^']", str(parameter.annotation))
            and "`[" not in entry
        ):
            found.append(f"{name} has no shape")
        elif parameter.default is not parameter.empty and "default" not in entry:
            found.append(f"{name} has no default")
    return found


@pytest.mark.parametrize("name", PUBLIC)
def test_every_parameter_is_described(name):
    assert gaps(PUBLIC[name]) == []


@pytest.mark.parametrize(
    ("old", "new", "expected"),
    [
        ("", "", []),
        ("    size: 1 by default.", "", ["size is not described"]),
        ("x:", "y:", ["y is not a parameter", "x is not described"]),
        ("`[rows]`", "The inputs", ["x has no shape"]),
        ("1 by default", "A number", ["size has no default"]),
        ("Scales", "$summary", ["$summary is not filled in"]),
    ],
)
def test_a_gap_is_found(old, new, expected):
    def op(x: Float[jax.Array, " rows"], *, size: int = 1): ...

    op.__doc__ = "Scales.\n\nArgs:\n    x: `[rows]`.\n    size: 1 by default.".replace(old, new)
    assert gaps(op) == expected


@pytest.mark.parametrize("name", EXAMPLES)
def test_an_example_gives_what_it_shows(name):
    names = {"jax": jax, "jnp": jnp, "rj": rj}
    example = doctest.DocTestParser().get_doctest(EXAMPLES[name], names, name, None, 0)
    assert any(statement.want for statement in example.examples)
    assert doctest.DocTestRunner(verbose=False).run(example).failed == 0


def test_every_family_of_ops_has_an_example():
    def family(name):
        return PUBLIC[name].__module__.split(".")[2]

    ops = [n for n in rj.__all__ if n in PUBLIC and "backend:" in PUBLIC[n].__doc__]
    assert {family(n) for n in ops} == {family(n) for n in ops if n in EXAMPLES}


@pytest.mark.parametrize("name", [name for name in LAYERS if name != "sliding MLA"])
def test_a_layer_lists_its_weights_and_its_cache(name):
    flags = [field.name for field in dataclasses.fields(LAYERS[name]) if "bool" in str(field.type)]
    flags = [flag for flag in flags if flag != "full_rank_gate"]  # That one takes a weight away.
    layer = dataclasses.replace(LAYERS[name], **dict.fromkeys(flags, True))
    assert entries(type(layer), "Weights").keys() == layer.parameters().keys()
    assert entries(type(layer), "Cache").keys() == layer.cache_shapes().keys()


def test_shared_text_is_nested_and_indented():
    def op(): ...

    op.__doc__ = "\nArgs:\n    $both"
    documented({"both": "\n  x: $rows.\n  y: Too.\n", "rows": "shared"}, rows="own")(op)
    assert op.__doc__ == "Args:\n    x: own.\n    y: Too."


def test_a_docstring_that_python_oo_has_removed_stays_absent():
    def op(): ...

    assert documented({})(op) is op
    assert op.__doc__ is None
