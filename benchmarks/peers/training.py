"""The peers of a forward and backward pass."""

from functools import partial
from importlib import import_module

import torch

from benchmarks.peers.tensors import Run, normal


def delta_rule(gate: str) -> Run:
    """`gate` is KDA's "bounded" or "softplus", or "scalar". Like ours, it takes raw inputs."""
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
        with torch.enable_grad():
            return torch.autograd.grad(op(**arrays, **options)[0], leaves, cotangent)

    return run


def _fla(name: str) -> Run:
    return getattr(import_module(f"fla.ops.{name}"), f"chunk_{name}")
