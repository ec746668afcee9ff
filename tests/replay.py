"""Maps a recorded case onto the public API. `cases/README.md` describes the cases."""

import functools

import jax
import numpy as np

import recurrent_jax as rj


def replay(op: str, inputs: dict[str, np.ndarray], params: dict, backend: str) -> dict:
    return _OPS[op](inputs, params, backend)


def _run(op, backend, arrays, **options):
    return jax.jit(functools.partial(op, backend=backend, **options))(**arrays)


def _given(inputs, *names):
    return {name: inputs[name] for name in names if inputs.get(name) is not None}


def _rows(inputs, *names):
    """Packed arrays. A capacity is at least 1, so one with no rows gets a row of padding."""
    arrays = _given(inputs, *names)
    return {n: x if len(x) else np.zeros((1, *x.shape[1:]), x.dtype) for n, x in arrays.items()}


def _pool_plan(inputs):
    """The plan, and whether it is a decode step."""
    lengths = np.asarray(inputs["lengths"])
    decode = lengths.max(initial=0) <= 1
    capacity = rj.Capacity(
        tokens=max(1, len(inputs["x"])),
        requests=max(1, len(lengths)),
        slots=len(inputs["pool"]),
        tokens_per_request=1 if decode else None,
    )
    metadata = _given(inputs, "computed", "slots")
    return rj.plan_batch(lengths, **metadata, null_slot=0, capacity=capacity), decode


def _conv(inputs, params, backend):
    plan, decode = _pool_plan(inputs)
    arrays = _rows(inputs, "x") | _given(inputs, "weight", "bias")
    arrays |= {"pool": inputs["pool"].swapaxes(1, 2), "plan": plan}
    y, pool = _run(
        rj.conv_decode if decode else rj.conv_prefill, backend, arrays, activation="silu"
    )
    return {"y": y[: len(inputs["x"])], "pool": pool.swapaxes(1, 2)}


def _ssd(inputs, params, backend):
    plan, decode = _pool_plan(inputs)
    arrays = _rows(inputs, "x", "dt", "B", "C", "z") | _given(inputs, "A", "D", "dt_bias", "pool")
    op = rj.ssd_decode if decode else rj.ssd_prefill
    y, pool = _run(op, backend, arrays | {"plan": plan}, dt_softplus=True)
    return {"y": y[: len(inputs["x"])], "pool": pool}


def _state_passing(inputs, params, backend):
    arrays = _given(inputs, "states", "dA_cumsum", "seq_idx", "initial_states")
    return {"out": _run(rj.ssd_state_passing, backend, arrays)}


def _attention(inputs, params, backend):
    arrays = _rows(inputs, "q", "k", "v")
    capacity = rj.Capacity(
        tokens=len(arrays["q"]),
        key_tokens=len(arrays["k"]),
        requests=max(1, len(inputs["lengths"])),
    )
    plan = rj.plan_batch(inputs["lengths"], **_given(inputs, "key_lengths"), capacity=capacity)
    options = _given(params, "window", "scale")
    out = _run(rj.packed_attention, backend, arrays | {"plan": plan}, **options)
    return {"out": out[: len(inputs["q"])]}


_OPS = {"conv": _conv, "ssd": _ssd, "state_passing": _state_passing, "attention": _attention}
