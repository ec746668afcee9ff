"""The import rules in `.importlinter` hold, and names are unique and documented."""

import ast
import collections
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import recurrent_jax as rj

ROOT = Path(__file__).parents[1]
PACKAGES = "recurrent_jax", "pallas_kernels", "benchmarks", "examples"


def lint_imports(folder):
    command = [Path(sys.executable).with_name("lint-imports"), "--no-cache"]
    environment = os.environ | {"PYTHONPATH": str(folder), "COLUMNS": "200"}
    return subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True)


def test_imports_follow_the_layout():
    result = lint_imports(ROOT)
    assert result.returncode == 0, result.stdout


def test_each_import_rule_can_fail(tmp_path):
    shutil.copy(ROOT / ".importlinter", tmp_path)
    for package in PACKAGES:
        shutil.copytree(ROOT / package, tmp_path / package, ignore=shutil.ignore_patterns("*.pyc"))
    for folder, module in {
        "recurrent_jax/plans": "recurrent_jax.ops.packed",
        "pallas_kernels/ssd": "pallas_kernels.delta.inputs",
        "recurrent_jax/layers": "pallas_kernels.common.maths",
        "examples": "recurrent_jax.ops.packed",
        "pallas_kernels/conv": "pallas_kernels.mosaic_lib.ptx",
        "recurrent_jax/ops": "pallas_kernels.ssd.hopper.prefill",
    }.items():
        (tmp_path / folder / "stray.py").write_text(f"import {module}\n")
    assert "Contracts: 0 kept, 6 broken" in lint_imports(tmp_path).stdout


def test_importing_the_library_imports_neither_mosaic_nor_triton():
    code = "import sys, recurrent_jax; print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", code], cwd=ROOT, text=True).split()
    assert "pallas_kernels.ssd.backends" in modules
    assert not {"triton", "jax_triton", "jax.experimental.pallas.mosaic_gpu"} & set(modules)


def test_no_test_imports_another():
    sources = {path: path.read_text(encoding="utf-8") for path in (ROOT / "tests").rglob("*.py")}
    pattern = re.compile(r"^(from|import) tests\S*\.test_", re.MULTILINE)
    assert sources
    assert [path.name for path, text in sources.items() if pattern.search(text)] == []


def test_no_two_classes_of_the_kernels_share_a_name():
    names = collections.Counter(
        node.name
        for path in (ROOT / "pallas_kernels").rglob("*.py")
        for node in ast.parse(path.read_text(encoding="utf-8")).body
        if isinstance(node, ast.ClassDef) and not node.name.startswith("_")
    )
    assert names
    assert [name for name, count in names.items() if count > 1] == []


@pytest.mark.parametrize("name", [*rj.__all__, *rj.layers.__all__])
def test_the_manual_covers_every_public_name(name):
    pages = "".join(path.read_text(encoding="utf-8") for path in (ROOT / "docs").glob("*.md"))
    assert f"`{name}" in pages or f"rj.{name}" in pages
