"""Imports run one way: demo and examples → public names; layers → ops → plans → kernels."""

import ast
from pathlib import Path

import pytest

import recurrent_jax as rj

ROOT = Path(__file__).parents[1]
OURS = ("recurrent_jax", "pallas_kernels", "benchmarks", "examples", "tests")
ALLOWED = {
    "pallas_kernels": ("pallas_kernels",),
    "recurrent_jax/plans": ("pallas_kernels", "recurrent_jax.plans"),
    "recurrent_jax/ops": ("pallas_kernels", "recurrent_jax.plans", "recurrent_jax.ops"),
    "recurrent_jax/layers": (
        "pallas_kernels",
        "recurrent_jax.plans",
        "recurrent_jax.ops",
        "recurrent_jax.layers",
    ),
}


def imports(folder):
    paths = list((ROOT / folder).rglob("*.py"))
    assert paths
    for path in paths:
        for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
            if isinstance(node, ast.Import):
                yield from (alias.name for alias in node.names)
            elif isinstance(node, ast.ImportFrom):
                assert node.level == 0, path
                yield node.module


@pytest.mark.parametrize("folder", ALLOWED)
def test_imports_run_one_way(folder):
    ours = {name for name in imports(folder) if name.startswith(OURS)}
    assert {name for name in ours if not name.startswith(ALLOWED[folder])} == set()


@pytest.mark.parametrize("folder", ["recurrent_jax/demo", "examples"])
def test_demos_use_public_names_only(folder):
    ours = {name for name in imports(folder) if name.startswith(OURS)}
    own = folder.replace("/", ".")
    assert {name for name in ours if not name.startswith(own)} == {"recurrent_jax"}


@pytest.mark.parametrize("name", [*rj.__all__, *rj.layers.__all__])
def test_the_manual_covers_every_public_name(name):
    pages = "".join(path.read_text(encoding="utf-8") for path in (ROOT / "docs").glob("*.md"))
    assert f"`{name}" in pages or f"rj.{name}" in pages
