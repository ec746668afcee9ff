"""The peer of the delta rule's forward and backward pass: flash-linear-attention.

Its autotuner takes minutes, so each kernel is pinned to one of the configurations that it would
try: the nearest to the one in `_PINS`, or else to `_USUAL`. These were chosen by their registers
and shared memory, and not by timing, so a full search may find a faster peer. `FLA_CANDIDATES=n`
lets the autotuner time the n nearest.
"""

import math
import os
from functools import partial
from importlib import import_module
from typing import Any
from unittest import mock

import torch
from triton.runtime.autotuner import Autotuner

from benchmarks.peers.tensors import Run, normal

_USUAL = {"BT": 32, "BS": 64, "BK": 64, "BV": 64, "BH": 4, "num_warps": 4, "num_stages": 2}
_PINS = {
    # These spill less than the usual, or leave room for more programs on a core.
    "chunk_kda_fwd_kernel_intra_sub_chunk": {"BK": 32},
    "chunk_kda_fwd_kernel_inter_solve": {"BK": 32},
    "chunk_kda_bwd_kernel_wy_dqkg": {"num_stages": 1},
    "chunk_gated_delta_rule_fwd_kernel_inter_solve": {"num_warps": 2, "num_stages": 1},
    # A program of these scans has a core to itself in any case, so its pipeline can be deep.
    "chunk_kda_fwd_kernel_h_o": {"num_stages": 3},
    "chunk_kda_bwd_kernel_dhu_dv": {"num_stages": 3},
    "chunk_gated_delta_rule_bwd_kernel_dhu_blockdim64": {"num_warps": 8, "num_stages": 3},
}

_prune = Autotuner.prune_configs


def delta_rule(gate: str) -> Run:
    """`gate` is KDA's "bounded" or "softplus", or "scalar". Like ours, it takes raw inputs."""
    channels: tuple[int, ...]
    if gate == "scalar":
        op, key_heads, channels = _fla("gated_delta_rule"), 16, ()
    else:
        bound = -5.0 if gate == "bounded" else None
        op = partial(_fla("kda"), safe_gate=bound is not None, lower_bound=bound)
        key_heads, channels = 32, (128,)
    q, k, v, cotangent = (normal(8, 2048, heads, 128) for heads in (key_heads, key_heads, 32, 32))
    arrays = {
        "q": q,
        "k": k,
        "v": v,
        "g": normal(8, 2048, 32, *channels),
        "beta": normal(8, 2048, 32),
        "A_log": normal(32, dtype=torch.float32),
        "dt_bias": normal(32, *channels, dtype=torch.float32).flatten(),
    }
    leaves = [x.requires_grad_() for x in arrays.values()]
    options = {f"use_{step}_in_kernel": True for step in ("qk_l2norm", "gate", "beta_sigmoid")}

    def run() -> object:
        with torch.enable_grad(), mock.patch.object(Autotuner, "prune_configs", _nearest):
            return torch.autograd.grad(op(**arrays, **options)[0], leaves, cotangent)

    return run


def _nearest(tuner: Any, arguments: dict[str, Any]) -> list[Any]:
    wanted = _USUAL | _PINS.get(tuner.base_fn.__name__, {})

    def distance(config: Any) -> float:
        given = config.all_kwargs()
        return sum(abs(math.log(given[key] / wanted[key])) for key in wanted if key in given)

    count = int(os.environ.get("FLA_CANDIDATES", "1"))
    return sorted(_prune(tuner, arguments), key=distance)[:count]


def _fla(name: str) -> Any:
    return getattr(import_module(f"fla.ops.{name}"), f"chunk_{name}")
