"""Compiling through jax-triton: the cache on disk, and the limit on shared memory."""

import dataclasses
import re
import subprocess
import sys
import warnings

import jax
import jax.numpy as jnp
import pytest

from benchmarks import offline
from pallas_kernels.common.maths import dot
from pallas_kernels.triton_lib import compiler
from pallas_kernels.triton_lib.kernel import _load
from pallas_kernels.triton_lib.launch import launch
from pallas_kernels.triton_lib.tiles import block, load, store, sum_over
from tests.support import BF16

pytestmark = pytest.mark.compiles


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    forget()
    return tmp_path / "recurrent-jax"


def forget():
    compiler._cached.cache_clear()
    _load.cache_clear()


def square(size=64, depth=16, stages=1, target=offline.H100):
    """The kernel of x·xᵀ, summed over 8 slices of this depth."""

    def kernel(_, x, out):
        rows = block(0, size, size)

        def term(i):
            left, right = (load(x, side, rows, block(i, depth, 8 * depth)) for side in (0, 1))
            return dot(left, right.T)

        store(out, rows, rows, value=sum_over(term, 8))

    def run(x):
        outputs = {"out": jax.ShapeDtypeStruct((size, size), jnp.float32)}
        options = {"programs": 1, "warps": 4, "stages": stages}
        return launch(kernel, name="square", inputs={"x": x}, outputs=outputs, **options)

    with offline.tracing_for(target):
        program = jax.make_jaxpr(run)(jax.ShapeDtypeStruct((2, size, 8 * depth), BF16))
    return offline.triton_kernels(program)[0]


def test_a_second_process_does_not_compile(folder):
    with warnings.catch_warnings(action="error"):  # Such as for a deprecated argument.
        descriptor = compiler.describe(square())
    (source,) = folder.glob("*.py")
    assert source.read_text() == square().code
    script = f"""
from pallas_kernels.triton_lib import compiler
from {__name__} import square
del compiler._compile
print(compiler.describe(square()).hex())
"""
    output = subprocess.run([sys.executable, "-c", script], capture_output=True, check=True).stdout
    assert output.decode().strip() == descriptor.hex()


def test_kernels_that_differ_share_no_entry(folder):
    kernel = square()
    changes = {"programs": 2}, {"warps": 2}, {"stages": 2}
    others = square(depth=32), square(target=offline.A100)
    kernels = kernel, *others, *(dataclasses.replace(kernel, **change) for change in changes)
    assert len({compiler.describe(x) for x in kernels}) == len(list(folder.glob("*.bin"))) == 6


@pytest.mark.parametrize("keep", [0, 100])
def test_a_damaged_entry_is_replaced(folder, keep):
    ptx = compiler.ptx(compiler.describe(square()))
    (entry,) = folder.glob("*.bin")
    entry.write_bytes(entry.read_bytes()[:keep])
    forget()
    assert compiler.ptx(compiler.describe(square())) == ptx == compiler.ptx(entry.read_bytes())


def test_a_cache_that_cannot_be_written_only_costs_time(folder):
    folder.write_text("A file is in the folder's way.")
    assert ".entry square" in compiler.ptx(compiler.describe(square()))


def test_stages_are_dropped_until_they_fit():
    needed = [
        compiler.shared_bytes(compiler.describe(square(depth=128, stages=6, target=target)))
        for target in (offline.H100, offline.L4)
    ]
    assert needed == [6 * 2**15, 3 * 2**15]


@pytest.mark.parametrize(("target", "product"), [(offline.H100, "wgmma"), (offline.L4, "mma.sync")])
def test_stopping_before_llvm_gives_the_same_shared_memory_and_shows_the_products(target, product):
    kernel = square(depth=128, stages=4, target=target)
    allocation = offline.allocate(kernel)
    assert allocation.shared_bytes == compiler.shared_bytes(compiler.describe(kernel))
    assert re.search(rf"{product}\S*bf16", allocation.code)


def test_too_much_shared_memory_is_refused_with_the_kernels_line():
    message = r"square, at kernels/test_compiler.py:\d+, needs 262144 bytes .* H100.* 232448"
    with pytest.raises(NotImplementedError, match=message):
        compiler.describe(square(depth=1024))
