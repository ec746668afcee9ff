"""The peers that run in JAX itself: cuDNN through `jax.nn`, and jax-linear-attention.

Each is a twin of one of our calls, which ignores its backend. The latter takes dense batches with
activated gates and no initial states, so it does a little less than ours do.
"""

import dataclasses
import sys
from collections.abc import Callable
from importlib import import_module
from typing import Any

import jax.numpy as jnp
from jax import Array, nn

import recurrent_jax as rj
from benchmarks.builders.training import as_dense, train
from benchmarks.calls import Call, Random
from benchmarks.peers import fetch

_KERNELS = "mosaic_gpu"  # Its `impl` that is not plain JAX.
# cuDNN can fail while a CUDA graph is captured. Graphs do not change the GPU-busy time.
_NO_GRAPHS = {"xla_gpu_enable_command_buffer": ""}
# The workloads that jax-linear-attention has kernels for.
_LINEAR_ATTENTION = (
    *("ssd_prefill/8x2k", "ssd_prefill/1x16k", "ssd_prefill/1x16k-h16"),
    *("kda_prefill/8x2k-softplus", "kda_prefill/1x16k-softplus", "kda_prefill/1x32k-h12"),
    *("gdn_prefill/8x2k", "gdn_prefill/1x16k", "gdn_prefill/1x32k-h8"),
    *("backward/ssd-8x2k", "backward/kda-8x2k-softplus", "backward/gdn-1x32k-h8"),
    *("backward/causal-8x2k", "backward/causal-2x8k", "backward/d64-8x2k", "backward/conv-8x2k"),
)


def twins(name: str, call: Call) -> dict[str, Call]:
    """A workload's twins, by their peers' names."""
    found = {}
    if call.options.get("op") is rj.attention:
        options = call.options | {"op": _on_cudnn}
        found["cudnn"] = dataclasses.replace(call, options=options, compiler_options=_NO_GRAPHS)
    if name in _LINEAR_ATTENTION and (fetch.FOLDER / "jla").is_dir():
        found["jla"] = _linear_attention_twin(call)
    return found


def _on_cudnn(q: Array, k: Array, v: Array, window: int | None, backend: str) -> Array:
    """`jax.nn` needs values as wide as the keys."""
    padded = jnp.pad(v, [(0, 0)] * 3 + [(0, k.shape[-1] - v.shape[-1])])
    reach = None if window is None else (window - 1, 0)
    out = nn.dot_product_attention(
        q, k, padded, is_causal=True, local_window_size=reach, implementation="cudnn"
    )
    return out[..., : v.shape[-1]]


def _linear_attention_twin(call: Call) -> Call:
    trains = call.op is train
    dense = call if trains else as_dense(call)
    ours, arrays = dense.options["op"] if trains else dense.op, dense.arrays
    op: Callable[..., Array]
    if ours is rj.ssd:
        g = Random(arrays["dt"].shape, jnp.float32, low=-1)
        op, given = _scan, {"q": arrays["C"], "k": arrays["B"], "v": arrays["x"], "g": g}
    elif ours is rj.delta_rule:
        g = Random(arrays["gate"].shape, jnp.float32, low=-1)
        beta = Random(arrays["beta"].shape, jnp.float32, mean=0.5, spread=0.1)
        op, given = _scan, {name: arrays[name] for name in "qkv"} | {"g": g, "beta": beta}
    else:
        op, given = _attend if ours is rj.attention else _convolve, arrays
    if trains:
        return Call(train, given | {"cotangent": arrays["cotangent"]}, options={"op": op})
    return Call(op, given)


def _module(name: str) -> Any:
    if str(fetch.FOLDER) not in sys.path:
        sys.path.append(str(fetch.FOLDER))
    return import_module(f"jla.ops{name}")


def _scan(q: Array, k: Array, v: Array, backend: str, **gates: Array) -> Array:
    """Mamba-2 is its `simple_gla`."""
    kind, options = "simple_gla", {}
    if "beta" in gates:
        kind, options = "kda" if gates["g"].ndim == 4 else "gated_deltanet", {"use_qk_l2norm": True}
    out: Array = _module("").linear_attention(kind, q, k, v, impl=_KERNELS, **gates, **options)[0]
    return out


def _attend(q: Array, k: Array, v: Array, backend: str) -> Array:
    out: Array = _module(f".{_KERNELS}.attention").flash_attention(q, k, v)
    return out


def _convolve(x: Array, weight: Array, bias: Array, backend: str) -> Array:
    out: Array = _module(f".{_KERNELS}.short_conv").short_conv(x, weight, bias)
    return out
