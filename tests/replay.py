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


def _pool_plan(inputs, rows="x"):
    """The plan, and whether it is a decode step."""
    lengths = np.asarray(inputs["lengths"])
    decode = lengths.max(initial=0) <= 1
    checkpoints = _given(inputs, "checkpoint_offsets", "checkpoint_slots")
    capacity = rj.Capacity(
        tokens=max(1, len(inputs[rows])),
        requests=max(1, len(lengths)),
        slots=len(inputs["pool"]),
        tokens_per_request=1 if decode else None,
        checkpoints=bool(checkpoints),
    )
    metadata = {"computed": 0 * lengths} | _given(inputs, "computed", "slots") | checkpoints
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
    arrays = _given(inputs, "states", "dA_cumsum", "seq_idx")
    arrays["initial_state"] = inputs.get("initial_states")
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


def _delta_operands(inputs):
    return _rows(inputs, "q", "k", "v", "gate", "beta") | _given(inputs, "A_log", "dt_bias", "pool")


def _delta_rule(inputs, params, backend):
    plan, decode = _pool_plan(inputs, "q")
    op = rj.delta_rule_decode if decode else rj.delta_rule_prefill
    arrays = _delta_operands(inputs) | {"plan": plan}
    o, pool = _run(op, backend, arrays, **_given(params, "lower_bound"))
    return {"o": o[: len(inputs["q"])], "pool": pool}


def _checkpoint_export(inputs, params, backend):
    arrays = _rows(inputs, "raw_qkv")
    arrays |= _given(inputs, "checkpoint", "pool", "checkpoint_offsets", "checkpoint_slots")
    arrays["conv_pool"] = inputs["conv_pool"].swapaxes(1, 2)
    arrays["cu_seqlens"] = np.concatenate([[0], np.cumsum(inputs["lengths"])])
    options = _given(params, "state_len") | {"keep_stale_history": True}
    pool, conv_pool = _run(rj.export_checkpoints, backend, arrays, null_slot=0, **options)
    return {"conv_pool": conv_pool.swapaxes(1, 2), "pool": pool}


def _recoverssm(inputs, params, backend):
    """The plan has every batch row, and those that are not speculative are empty."""
    size, rows = len(inputs["accepted"]), inputs.get("request_indices")
    rows = np.arange(len(inputs["lengths"])) if rows is None else np.asarray(rows)

    def by_batch_row(values):
        values = np.asarray(values)
        spread = np.zeros((size, *values.shape[1:]), values.dtype)
        spread[rows] = values
        return spread

    table = inputs.get("block_table") if params.get("block_size") else None
    slots, lengths = by_batch_row(inputs["slots"]), by_batch_row(inputs["lengths"])
    computed = _given(inputs, "computed").get("computed", np.ones(size, int))
    if table is not None:
        table = np.where(slots[:, None] > 0, table, 0)
        computed = np.where(slots > 0, computed, 0)  # A null row's numbers may be anything.
    capacity = rj.Capacity(
        tokens=max(1, len(inputs["q"])),
        requests=size,
        slots=len(inputs["pool"]),
        speculative_tokens=params["window"],
        block_size=None if table is None else params["block_size"],
        blocks_per_request=None if table is None else table.shape[1],
    )
    plan = rj.plan_batch(
        lengths,
        computed=computed,
        slots=slots if table is None else None,
        source_slots=slots,
        slot_table=table,
        speculative=by_batch_row(np.ones(len(rows), bool)),
        null_slot=0,
        capacity=capacity,
    )
    arrays = _delta_operands(inputs) | {"plan": plan}
    o, records = _run(rj.delta_rule_verify, backend, arrays, **_given(params, "lower_bound"))

    # vLLM's verify leaves the window in the source slot, less its oldest row, which is never kept.
    conv_pool = inputs["conv_pool"].swapaxes(1, 2)
    window = conv_pool[slots.clip(min=0)][:, [0, *range(conv_pool.shape[1])]]
    arrays = {"records": records, "conv_window": window, "pool": inputs["pool"]}
    arrays |= {"conv_pool": conv_pool, "plan": plan, "accepted": inputs["accepted"]}
    pool, conv_pool = _run(rj.recoverssm_commit, backend, arrays)
    return {"o": o[: len(inputs["q"])], "pool": pool, "conv_pool": conv_pool.swapaxes(1, 2)}


def _paging(inputs, rows, cache, **more):
    """The arguments that a plan of a paged batch shares with its chunks."""
    lengths, table = np.asarray(inputs["lengths"]), np.asarray(inputs["page_table"])
    capacity = rj.Capacity(
        tokens=max(1, len(inputs[rows])),
        requests=max(1, len(lengths)),
        tokens_per_request=max(1, lengths.max(initial=0)),
        pages=len(inputs[cache]),
        page_size=inputs[cache].shape[1],
        pages_per_request=max(1, table.shape[1]),
        **more,
    )
    return {"lengths": lengths, "computed": inputs["computed"], "capacity": capacity}


def _reading_plan(inputs, cache):
    """A plan for a step whose writes are done.

    A request with fewer keys than queries has a negative `computed`. Its first queries see nothing,
    so they become a request of their own, on holes.
    """
    lengths, computed, table = (
        np.asarray(inputs[n]) for n in ("lengths", "computed", "page_table")
    )
    used = np.arange(table.shape[1]) * inputs[cache].shape[1] < (computed + lengths)[:, None]
    table = np.where(used, table, -1)  # The rest may be stale.
    if (computed < 0).any():
        blind = np.clip(-computed, 0, lengths)
        lengths = np.stack([blind, lengths - blind], axis=1).ravel()
        computed = np.stack([0 * blind, computed.clip(min=0)], axis=1).ravel()
        table = np.stack([np.full_like(table, -1), table], axis=1).reshape(len(lengths), -1)
    batch = _paging(
        inputs | {"lengths": lengths, "computed": computed, "page_table": table}, "q", cache
    )
    return rj.plan_batch(**batch, page_table=table), batch


def _latent_options(inputs, params, *names):
    scaled = inputs["cache"].dtype.itemsize == 1
    return _given(params, "window", "scale", *names, *["cache_scale"] * scaled)


def _mla_decode(inputs, params, backend):
    arrays = _rows(inputs, "q") | _given(inputs, "cache")
    arrays["plan"], _ = _reading_plan(inputs, "cache")
    out = _run(rj.latent_attention, backend, arrays, **_latent_options(inputs, params, "rank"))
    return {"out": out[: len(inputs["q"])]}


def _mla(inputs, params, backend):
    arrays = _rows(inputs, "q") | _given(inputs, "up_projection", "cache")
    arrays["plan"], batch = _reading_plan(inputs, "cache")
    decode = batch["capacity"].tokens_per_request == 1
    if not decode:
        arrays["chunks"] = rj.plan_mla_chunks(**batch, **_given(params, "window"))
    op = rj.mla_decode if decode else rj.mla_prefill
    out = _run(op, backend, arrays, **_latent_options(inputs, params, "rope_dim"))
    return {"out": out[: len(inputs["q"])]}


def _sparse_mla(inputs, params, backend):
    arrays = _rows(inputs, "q", "indices", "request")
    selection = {"indices": arrays["indices"], "owners": arrays["request"]}
    selection |= _rows(inputs, "page_table")
    rows, counts = _run(
        rj.sparse_mla_rows,
        backend.replace("mosaic", "auto"),
        selection,
        page_size=inputs["cache"].shape[1],
    )
    arrays = {"q": arrays["q"], "cache": inputs["cache"], "rows": rows, "counts": counts}
    out = _run(rj.sparse_latent_attention, backend, arrays, **_given(params, "rank", "scale"))
    return {"out": out[: len(inputs["q"])]}


def _qkvr_prep(inputs, params, backend):
    tokens, conv_cache = len(inputs["qkvr"]), inputs["conv_cache"]
    batch = _paging(
        inputs,
        "qkvr",
        "key_cache",
        conv_pages=len(conv_cache),
        conv_page_size=conv_cache.shape[2],
        conv_pages_per_request=max(1, inputs["conv_table"].shape[1]),
        conv_width=inputs["k_weight"].shape[1],
    )
    arrays = _rows(inputs, "qkvr", "log_scaling")
    arrays |= _given(inputs, "k_weight", "v_weight", "q_norm", "k_norm", "rel_proj", "conv_cache")
    arrays |= {"k_cache": inputs["key_cache"], "v_cache": inputs["value_cache"]}
    arrays["plan"] = rj.plan_batch(**batch, **_given(inputs, "page_table", "conv_table"))
    options = {"heads": params["num_q_heads"]} | _given(params, "eps")
    q, rel, *caches = _run(rj.qkvr_prep, backend, arrays, **options)
    written = dict(zip(("conv_cache", "key_cache", "value_cache"), caches, strict=True))
    return {"q": q.reshape(len(q), -1)[:tokens], "rel": rel[:tokens], **written}


def _rel_attention(inputs, params, backend):
    arrays = _rows(inputs, "q", "rel")
    arrays |= {"k_cache": inputs["key_cache"], "v_cache": inputs["value_cache"]}
    arrays["plan"], _ = _reading_plan(inputs, "key_cache")
    out = _run(rj.relative_attention, backend, arrays, **_given(params, "window", "scale"))
    return {"out": out[: len(inputs["q"])]}


_OPS = {
    "mla_decode": _mla_decode,
    "mla": _mla,
    "sparse_mla": _sparse_mla,
    "qkvr_prep": _qkvr_prep,
    "rel_attention": _rel_attention,
    "conv": _conv,
    "ssd": _ssd,
    "state_passing": _state_passing,
    "attention": _attention,
    "delta_rule": _delta_rule,
    "checkpoint_export": _checkpoint_export,
    "recoverssm": _recoverssm,
}
