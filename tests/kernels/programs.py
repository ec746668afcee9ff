"""The benchmark's workloads, and measures of a program that was compiled for a GPU."""

import math
import re

import jax

from benchmarks.workloads import Builder, workloads

WORKLOADS = workloads(Builder())
MOSAIC_PREFIXES = (
    *("flash_attention", "paged_attention/prefill", "rel_attention/prefill", "mla_prefill"),
    *("ssd_prefill/8", "ssd_prefill/1", "kda_prefill", "gdn_prefill"),
    *("mla_decode/b128x2", "sparse_mla/b128", "backward/kda", "backward/gdn"),
)
# The Hopper delta rule needs a bounded gate.
ON_MOSAIC = [n for n in WORKLOADS if n.startswith(MOSAIC_PREFIXES) and "softplus" not in n]


def size(tree):
    return sum(math.prod(x.shape) * x.dtype.itemsize for x in jax.tree.leaves(tree))


def largest_copy(compiled):
    """In elements."""
    shapes = re.findall(r"= \w+\[([\d,]+)\]\S* (?:copy|transpose)\(", compiled.as_text())
    return max((math.prod(map(int, shape.split(","))) for shape in shapes), default=0)
