"""The benchmark's workloads, and measures of a program that was compiled for a GPU."""

import math
import re

import jax

from benchmarks.workloads import Builder, workloads

# Each of these takes the code paths of another workload, at other sizes.
_REPEATS = (
    *("verify-b1x4-32k", "verify-b64x4-4k", "chunk-b1x64-64k", "decode-skewed", "d256-1x16k"),
    *("d64-8x2k", "b128x2-4k-h128", "b32x1-32k-h128", "b32x1-32k-h32", "b4x1-64k-h16", "b2-128k"),
    *("1x16k-h16", "1x32k-h12", "gdn_prefill/1x16k", "1x32k-h8", "16k-among-255", "1x16k-softplus"),
    *("causal-2x8k", "gdn-layer", "mamba2-layer"),
)
EVERY_WORKLOAD = workloads(Builder())
WORKLOADS = {name: call for name, call in EVERY_WORKLOAD.items() if not name.endswith(_REPEATS)}
MOSAIC_PREFIXES = (
    *("flash_attention", "paged_attention", "rel_attention", "mla_prefill"),
    *("ssd_prefill/8", "ssd_prefill/1", "kda_prefill", "gdn_prefill"),
    *("mla_decode/b128x2", "sparse_mla/b128", "latent_attention/b4x2"),
    *("backward/kda", "backward/gdn", "backward/ssd", "backward/causal", "backward/d256"),
)
ON_MOSAIC = [name for name in WORKLOADS if name.startswith(MOSAIC_PREFIXES)]
# Another workload compiles the kernels of each of these, at other sizes.
SPARE = {
    "pallas": (
        *("1x16k", "ragged", "mla_prefill/8x2k", "chunk-b1x512-64k", "verify-b8x4-32k"),
        *("verify-d256-b4x4-32k", "d96-8x2k", "8x2k-z", "state256", "dim128", "d256-2x8k"),
    ),
    "mosaic": (
        *("swa513-ragged", "swa4096-1x16k", "kda_prefill/ragged", "mla_prefill/8x2k"),
        *("chunk-b1x512-64k", "verify-d256-b4x4-32k", "paged_attention/decode-b32"),
        *("dim128", "kda_prefill/1x16k", "ssd_prefill/1x16k"),
    ),
}


def size(tree):
    return sum(math.prod(x.shape) * x.dtype.itemsize for x in jax.tree.leaves(tree))


def allowed_copy(name):
    """The elements of a copy that a serving workload needs, which is never of a pool or of rows."""
    if name.startswith(("kda_prefill", "gdn_prefill")):
        return 4  # XLA copies the zeros of one kernel's counter for the other's.
    return 2**15 * name.startswith("mla_prefill")  # Its tables.


def largest_copy(compiled):
    """In elements."""
    shapes = re.findall(r"= \w+\[([\d,]+)\]\S* (?:copy|transpose)\(", compiled.as_text())
    return max((math.prod(map(int, shape.split(","))) for shape in shapes), default=0)
