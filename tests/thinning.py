"""A pytest plugin that runs a covering subset of a test's matrix, in place of the whole product.

Under `@pytest.mark.covering`, every value of every parameter still occurs. Arguments ask for more:
`covering("op", "heads", backend=["pallas"])` keeps every combination of `op` and `heads` on
`pallas`. A name stands for all that are parametrised with it, and a test may have several marks.
A case that is marked `spare` repeats another, and is left out.

Only `slow` cases are ever left out, and none on a GPU or with `--every-case`.
"""

import collections
import random

import pytest

from tests.support import ON_GPU


def pytest_addoption(parser):
    parser.addoption("--every-case", action="store_true", help="run the whole of every matrix")


def coverage(item):
    """The values, and the combinations that its marks ask for, which a case covers."""
    params = item.callspec.params
    axes = {name: (name, repr(value)) for name, value in params.items()}
    for mark in item.iter_markers("parametrize"):
        if not isinstance(names := mark.args[0], str):
            axes |= dict.fromkeys(names, tuple(axes[name] for name in names))
    covered = set(axes.values())
    for mark in item.iter_markers("covering"):
        if all(params[name] in values for name, values in mark.kwargs.items()):
            covered.add(tuple(axes[name] for name in (*mark.args, *mark.kwargs)))
    return covered


def cover(cases, kept):
    """`kept`, and enough other keys of `cases` for their sets to cover as much as all do.

    Of equally useful cases it takes the one whose values have occurred least.
    """
    kept = list(kept)
    while True:
        seen = collections.Counter(entry for key in kept for entry in cases[key])
        gains = {
            key: (len(entries - seen.keys()), -sum(seen[entry] for entry in entries))
            for key, entries in cases.items()
        }
        best = max(gains, key=gains.get)
        if not gains[best][0]:
            return kept
        kept.append(best)


@pytest.hookimpl(tryfirst=True)  # Before `-m` and `-k`, so that they do not change the subset.
def pytest_collection_modifyitems(config, items):
    if ON_GPU or config.getoption("--every-case"):
        return
    matrices, dropped = collections.defaultdict(list), set()
    for item in items:
        if item.get_closest_marker("spare"):
            dropped.add(item)
        elif item.get_closest_marker("covering") and not item.get_closest_marker("gpu"):
            matrices[item.function].append(item)
    for function, cases in matrices.items():
        random.Random(function.__name__).shuffle(cases)  # Tests of one matrix take other subsets.
        quick = [item for item in cases if not item.get_closest_marker("slow")]
        dropped |= set(cases) - set(cover({item: coverage(item) for item in cases}, quick))
    config.hook.pytest_deselected(items=list(dropped))
    items[:] = [item for item in items if item not in dropped]
