"""A fingerprint follows a kernel's instructions and its launch, and nothing else."""

import pytest

from benchmarks.fingerprints import differences, fingerprint
from benchmarks.offline import Entry

PTX = """
.version 8.5
.entry add() {
    .reg .b32 %r<9>;
    .loc 1 20 4
$L__tmp3:
    add.s32 %r1, %r2, 1;  // line 20
    mul.lo.s32 %r3, %r1, %r2;
}
.file 1 "add.py"
.section .debug_info { .b8 7 }
"""
KERNEL = Entry("add", PTX, shared_bytes=0, programs=4)


@pytest.mark.parametrize(
    ("old", "new", "is_same"),
    [
        *((old, new, True) for old, new in [("20", "21"), ("%r1", "%r8"), ("tmp3", "tmp4")]),
        *((old, new, True) for old, new in [("add.py", "sum.py"), (".b8 7", ""), ("    ", "\t")]),
        *((old, new, False) for old, new in [(", 1;", ", 2;"), ("%r1, %r2;", "%r1, %r1;")]),
    ],
)
def test_only_the_code_counts(old, new, is_same):
    assert old in PTX
    changed = KERNEL._replace(ptx=PTX.replace(old, new))
    assert (fingerprint(changed) == fingerprint(KERNEL)) == is_same


def test_the_launch_counts():
    launches = KERNEL, KERNEL._replace(programs=5), KERNEL._replace(shared_bytes=16)
    assert len(set(map(fingerprint, launches))) == 3


def test_new_variants_are_listed_and_so_are_lost_ones_in_a_complete_run():
    recorded, found = {"a": ["1", "2"], "b": ["3"], "c": ["4"]}, {"a": ["1", "5"], "c": ["4"]}
    new = ["a: 1 of its 2 variants are new"]
    assert list(differences(recorded, found, complete=False)) == new
    assert list(differences(recorded, found, complete=True)) == [
        *new,
        "b: 1 of its 1 variants are gone",
    ]
