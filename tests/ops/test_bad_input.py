import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import recurrent_jax as rj
from tests.support import BF16, FP8
from tests.valid import (
    BARE,
    CHUNKS,
    FP8_CACHES,
    METADATA,
    PLAN,
    QKVR,
    VALID,
    ones,
)

BAD_VALUES = [
    (rj.packed_ssd, {"initial_state": ones(1, 4, 2, 5)}, "requests comes from plan.capacity"),
    (rj.packed_conv, {"initial_state": ones(2, 4, 8)}, "history comes from weight's taps"),
    (rj.packed_delta_rule, {"plan": rj.join_plans([BARE] * 2)}, "tables of 2 shards"),
    (rj.qkvr_prep, {"plan": rj.join_plans([QKVR["plan"]] * 3)}, "tables of 3 shards"),
    (rj.mla_prefill, {"chunks": rj.join_plans([CHUNKS] * 2)}, "chunks holds the tables of 2"),
    (rj.ssd, {"sequence_axis": 0}, "sequence_axis must name a mesh axis.*got 0"),
    *(
        (op, {"sequence_axis": "time"}, "sequence_axis must name a mesh axis.*'time'")
        for op in (rj.causal_conv, rj.ssd, rj.delta_rule)
    ),
    (rj.write_latent_cache, {"cache": ones(3, 4, 7)}, "rows of 7 columns.*take 8"),
    (rj.write_latent_cache, {"cache": ones(3, 4, 9, dtype=FP8)}, "cache_scale is needed"),
    (rj.write_latent_cache, {"page_stride": 3}, "page_stride must be at least 4"),
    (rj.write_latent_cache, {"page_stride": 6}, "page_size comes from page_stride"),
    (rj.latent_attention, {"rank": 9}, "rank must be at most 8"),
    (rj.latent_attention, {"cache_scale": 2}, "cache_scale is only for"),
    (rj.mla_decode, {"rope_dim": 5}, "rope_dim must be at most 4"),
    (rj.mla_decode, {"up_projection": ones(6, 4, 3)}, "leaves no value after a key of 3"),
    (rj.mla_decode, {"up_projection": ones(8, 4, 7)}, "rows of 9 columns.*take 10"),
    (rj.mla_prefill, {"window": 3}, "planned for window None, but this call's is 3"),
    (rj.mla_prefill, {"plan": QKVR["plan"]}, "chunks were planned for capacity"),
    (rj.sparse_mla_indices, {"top_k": 0}, "top_k must be at least 1"),
    (rj.sparse_mla_indices, {"weights": ones(6, 3)}, "weights must have shape.*heads=4"),
    (rj.sparse_mla_indices, {"cache": ones(3, 4, 7)}, "rows of 7 columns, but q has 8"),
    (rj.sparse_mla_rows, {"owners": [0, 0]}, r"owners must have shape \(1,\)"),
    (rj.sparse_mla_rows, {"page_stride": 3}, "page_stride must be at least 4"),
    (rj.sparse_mla_rows, {"owners": [1]}, r"owners\[0\] is 1, but page_table has 1 rows"),
    (rj.sparse_mla_rows, {"page_table": [[2**29]]}, "whose rows do not fit in int32"),
    (
        rj.sparse_mla_rows,
        {"indices": [[1], [5]], "owners": [0, 1], "page_table": [[0, 0], [2, 0]]},
        r"reach page 0 as page_table\[0\]\[0\] and as page_table\[1\]\[1\]",
    ),
    (rj.sparse_mla, {"rows": [[0, 12]] * 6}, r"rows\[0\]\[1\] is 12, past the 12 rows of cache"),
    (rj.sparse_mla, {"rows": [[0]] * 5}, r"rows must have shape \[tokens=6, k\]"),
    (rj.sparse_mla, {"layer": 0}, r"cache must have shape \[layers, pages"),
    (rj.sparse_latent_attention, {"counts": [1]}, r"counts must have shape \(6,\)"),
    (rj.qkvr_prep, {"heads": 2}, "qkvr has 76 columns, but 2 heads and 2 KV heads.*take 54"),
    (rj.qkvr_prep, {"v_offset": 7}, "columns of conv_cache overlap"),
    (rj.qkvr_prep, {"k_offset": 13, "v_offset": 0}, "k_offset is 13, so its 8 columns leave"),
    (rj.qkvr_prep, {"k_weight": ones(8, 4)}, "k_weight must have shape.*channels=16"),
    (rj.qkvr_prep, dict.fromkeys(("k_weight", "v_weight"), ones(16, 5)), "conv_width is 4"),
    (rj.qkvr_prep, {"conv_cache": ones(3, 2, 2, 20)}, "conv_cache has 3 pages"),
    (rj.qkvr_prep, {"conv_cache": ones(4, 2, 4, 20)}, "comes from plan.capacity.conv_page_size"),
    (rj.qkvr_prep, {"plan": PLAN}, "plan has no conv pages"),
    (rj.qkvr_prep, {"plan": METADATA._replace(seq_idx=[0])}, "plan.seq_idx must have shape"),
    (rj.relative_attention, {"rel": ones(6, 2, 5)}, "rel must have shape.*heads=4"),
    (
        rj.relative_attention,
        {"rel": rj.RelativeFeatures(ones(6, 4, 5), ones(3, 5))},
        "rel.features must have shape.*features=3",
    ),
    (
        rj.delta_rule,
        {"initial_state": ones(1, 4, 5, 2)},
        "initial_state must have shape.*value_dim=2",
    ),
    (rj.delta_rule_prefill, {"lower_bound": -5.5}, "lower_bound must be from -5.0 up to 0"),
    (rj.delta_rule_prefill, {"lower_bound": 0}, "lower_bound must be from -5.0 up to 0"),
    (rj.delta_rule_prefill, {"gate": ones(6, 4, 2)}, "gate must have shape.*key_dim=5"),
    (rj.delta_rule_prefill, {"dt_bias": ones(4, 5)}, r"dt_bias must have shape \[heads=4\]"),
    (
        rj.delta_rule_prefill,
        {"q": ones(6, 3, 5), "k": ones(6, 3, 5)},
        "3 key_heads of q must divide",
    ),
    (
        rj.delta_rule_prefill,
        {"A_log": ones(4), "activate_gate": False},
        "A_log is part of the gate",
    ),
    (
        rj.delta_rule_prefill,
        {"negative_eigenvalues": True, "activate_beta": False},
        "activate_beta=False",
    ),
    (rj.write_kv_cache, FP8_CACHES | {"k_scale": 1e-50, "v_scale": 1}, "k_scale must be positive"),
    (rj.causal_conv, {"initial_state": ones(1, 4, 8)}, r"initial_state must have shape.*history=3"),
    (rj.causal_conv, {"x": ones(1, 0, 8)}, "x must not be empty"),
    (rj.conv_prefill, {"x": ones(5, 8)}, r"x must have shape \[tokens=6.*capacity.tokens"),
    (rj.conv_prefill, {"weight": ones(4, 8)}, r"weight must have shape \[channels=8.*\(4, 8\)"),
    (rj.conv_prefill, {"weight": ones(8, 1)}, "weight must have at least 2 taps"),
    (rj.conv_prefill, {"bias": ones(7)}, "bias must have shape"),
    (rj.conv_prefill, {"pool": ones(3, 2, 8)}, "pool must hold 3 rows"),
    (rj.conv_prefill, {"pool": ones(3, 8, 3)}, "pool must have shape"),
    (rj.conv_prefill, {"pool": ones(2, 3, 8)}, "pool has 2 slots, but plan.capacity.slots is 3"),
    (rj.conv_prefill, {"pool": ones(2, 3, 3, 8)}, "layer must be given"),
    (rj.conv_prefill, {"pool": ones(2, 3, 3, 8), "layer": 2}, "layer must be at most 1"),
    (rj.conv_prefill, {"pool": ones(2, 3, 3, 8), "layer": np.int32(-1)}, "layer must be at least"),
    (rj.conv_prefill, {"layer": 0}, r"pool must have shape \[layers"),
    (rj.conv_prefill, {"plan": BARE}, "plan has no slots"),
    (rj.conv_prefill, {"activation": "relu"}, "activation must be one of"),
    (rj.conv_prefill, {"backend": "cuda"}, "backend must be one of"),
    (rj.ssd, {"initial_state": ones(1, 4, 5, 2)}, "initial_state must have shape"),
    (rj.ssd_prefill, {"B": ones(6, 3, 5), "C": ones(6, 3, 5)}, "3 groups of B must divide the 4"),
    (rj.ssd_prefill, {"C": ones(6, 2, 4)}, "C must have shape.*state comes from B"),
    (rj.ssd_prefill, {"dt": ones(6, 4, 1)}, "dt must have shape"),
    (rj.ssd_prefill, {"D": ones(4, 3)}, "D must have shape"),
    (rj.ssd_prefill, {"z": ones(6, 8)}, "z must have shape"),
    (rj.ssd_prefill, {"dt_limit": (1, 0)}, "dt_limit must have low ≤ high"),
    (rj.ssd_state_passing, {"dA_cumsum": ones(2, 4, 8)}, "dA_cumsum must have shape"),
    (rj.ssd_state_passing, {"seq_idx": [0]}, "seq_idx must have shape"),
    (rj.ssd_state_passing, {"initial_state": ones(1, 4, 9)}, r"seq_idx\[1\] is 1"),
    (rj.gated_rms_norm, {"gate": ones(5, 8)}, "gate must have shape"),
    (rj.gated_rms_norm, {"group_size": 3}, "group_size must divide the 8 channels"),
    (rj.gated_rms_norm, {"eps": -1.0}, "eps must not be negative"),
    (rj.attention, {"q": ones(1, 6, 3, 8)}, "2 kv_heads of k must divide the 3 heads of q"),
    (rj.attention, {"window": 0}, "window must be at least 1"),
    (rj.attention, {"scale": 0}, "scale must be positive"),
    (rj.attention, {"sinks": ones(2)}, r"sinks must have shape \[heads=4\], got \(2,\)"),
    (rj.packed_attention, {"sinks": ones(1, 4)}, r"sinks must have shape \[heads=4\]"),
    (rj.paged_attention, {"sinks": ones(5)}, "sinks must have shape.*heads comes from q"),
    (rj.attention, {"soft_cap": 0}, "soft_cap must be positive"),
    (rj.attention, {"soft_cap": float("nan")}, "soft_cap must not be NaN"),
    (rj.packed_attention, {"soft_cap": -30.0}, "soft_cap must be positive"),
    (rj.paged_attention, {"soft_cap": float("inf")}, "soft_cap must be positive, and within"),
    (rj.packed_attention, {"k": ones(7, 2, 8)}, "k must have shape.*capacity.tokens"),
    (rj.packed_attention, {"v": ones(6, 1, 3)}, "v must have shape"),
    (rj.paged_attention, {"plan": BARE}, "plan has no pages"),
    (rj.paged_attention, {"k_cache": ones(3, 8, 2, 8)}, "k_cache must have shape.*page_size=4"),
    (rj.paged_attention, {"k_scale": 1.0}, "k_scale is only for float8_e4m3fn"),
    (rj.write_kv_cache, {"v_cache": ones(2, 4, 2, 3)}, "v_cache must have shape"),
    (rj.write_kv_cache, FP8_CACHES, "k_scale is needed"),
    (rj.write_kv_cache, FP8_CACHES | {"k_scale": 1, "v_scale": -1}, "v_scale must be positive"),
    (
        rj.write_kv_cache,
        FP8_CACHES | {"k_scale": ones(2), "v_scale": 1},
        "k_scale must be a scalar",
    ),
]
BAD_TYPES = [
    (rj.mla_prefill, {"chunks": PLAN}, "chunks must come from plan_mla_chunks"),
    (rj.mla_decode, {"up_projection": ones(6, 4, 7, dtype=BF16)}, "up_projection must have dtype"),
    (rj.sparse_mla_rows, {"indices": [[0.5]]}, "indices must hold integers"),
    (rj.qkvr_prep, {"plan": None}, "plan must be a Plan or a TokenMetadata"),
    (rj.qkvr_prep, {"rel_proj": ones(3, 5, dtype=BF16)}, "rel_proj must have dtype float32"),
    (rj.ssd_state_passing, {"out_dtype": "foo"}, "out_dtype must be"),
    (rj.conv_prefill, {"x": ones(6, 8, dtype=np.int32)}, "x must have dtype"),
    (rj.conv_prefill, {"weight": [[1.0] * 4] * 8}, "weight must be a JAX or NumPy array"),
    (rj.conv_prefill, {"plan": [5]}, "plan must be a Plan"),
    (rj.conv_prefill, {"pool": ones(2, 3, 3, 8), "layer": 0.5}, "layer must be an integer"),
    (rj.ssd_prefill, {"B": ones(6, 2, 5, dtype=BF16)}, "B must have dtype float32, got bfloat16"),
    (rj.ssd_prefill, {"dt_limit": 1}, "dt_limit must be a pair"),
    (rj.ssd_prefill, {"dt_softplus": "yes"}, "dt_softplus must be True or False"),
    (rj.ssd_state_passing, {"seq_idx": [0, 0.5]}, "seq_idx must hold integers"),
    (rj.ssd_state_passing, {"out_dtype": np.int8}, "out_dtype must be"),
    (rj.attention, {"window": (4, 0)}, "window must be an integer"),
    (rj.attention, {"sinks": [0.0] * 4}, "sinks must be a JAX or NumPy array, got list"),
    (rj.paged_attention, {"sinks": ones(4, dtype=int)}, "sinks must have dtype bfloat16 or"),
    (rj.attention, {"soft_cap": True}, "soft_cap must be a Python number"),
    (rj.packed_attention, {"v": ones(6, 2, 3, dtype=BF16)}, "v must have dtype float32"),
    (rj.paged_attention, {"v_cache": FP8_CACHES["v_cache"]}, "v_cache must have dtype float32"),
]


@pytest.mark.parametrize(
    ("error", "op", "change", "message"),
    [(ValueError, *row) for row in BAD_VALUES] + [(TypeError, *row) for row in BAD_TYPES],
)
def test_names_the_argument_and_loses_no_pool(error, op, change, message):
    arguments = VALID[op] | change
    names = arguments.keys() & {"pool", "cache", "conv_cache", "k_cache", "v_cache"}
    pools = {name: jnp.asarray(arguments.pop(name)) for name in names}
    with pytest.raises(error, match=message):
        jax.jit(functools.partial(op, **arguments), donate_argnames=names)(**pools)
    assert not any(pool.is_deleted() for pool in pools.values())


@pytest.mark.parametrize("op", VALID)
def test_the_unchanged_arguments_are_valid(op):
    assert rj.backends_of(lambda: op(**VALID[op], backend="xla")) == [(op.__name__, "xla")]


@pytest.mark.parametrize("op", VALID)
def test_strict_promotion_rules_are_no_obstacle(op, backend):
    arguments = {n: x.astype(BF16) if hasattr(x, "dtype") else x for n, x in VALID[op].items()}
    with jax.numpy_rank_promotion("raise"), jax.numpy_dtype_promotion("strict"):
        assert rj.backends_of(op, **arguments, backend=backend) == [(op.__name__, backend)]


def test_verify_gives_nan_to_a_request_that_mixed_false_rules_out():
    layer = rj.layers.Mamba2(hidden=4, heads=1, dim=2, state=2)
    capacity = rj.Capacity(tokens=5, requests=2, slots=2, speculative_tokens=2)
    batch = {"computed": [0, 0], "slots": [0, 1], "speculative": [False, True]}
    plan = rj.plan_batch([2, 2], **batch, capacity=capacity)
    shapes = jax.eval_shape(layer.init_weights, jax.random.key(0)), layer.init_cache(capacity)
    weights, cache = jax.tree.map(lambda x: ones(*x.shape), shapes)
    verify = jax.jit(functools.partial(layer.verify, mixed=False, backend="xla"))
    y, _, _ = verify(weights, ones(5, 4), cache, plan)
    assert np.isnan(y[:, 0]).tolist() == [True, True, False, False, False]


def test_decode_ops_refuse_a_plan_that_allows_prefills():
    for op, like in ((rj.conv_decode, rj.conv_prefill), (rj.ssd_decode, rj.ssd_prefill)):
        with pytest.raises(ValueError, match="tokens_per_request=1"):
            op(**VALID[like])
