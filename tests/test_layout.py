"""Imports run one way: demo → public names; ops → plans → kernels."""

import ast
from pathlib import Path

import pytest

import recurrent_jax as rj

ROOT = Path(__file__).parents[1]
OURS = ("recurrent_jax", "pallas_kernels", "benchmarks", "tests")
ALLOWED = {
    "pallas_kernels": ("pallas_kernels",),
    "recurrent_jax/plans": ("pallas_kernels", "recurrent_jax.plans"),
    "recurrent_jax/ops": ("pallas_kernels", "recurrent_jax.plans", "recurrent_jax.ops"),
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


def test_the_demo_uses_public_names_only():
    ours = {name for name in imports("recurrent_jax/demo") if name.startswith(OURS)}
    assert {name for name in ours if not name.startswith("recurrent_jax.demo")} == {"recurrent_jax"}


@pytest.mark.parametrize("name", rj.__all__)
def test_the_manual_covers_every_public_name(name):
    pages = "".join(path.read_text(encoding="utf-8") for path in (ROOT / "docs").glob("*.md"))
    assert f"`{name}" in pages or f"rj.{name}" in pages
