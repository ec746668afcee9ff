"""Small, valid arguments for each op."""

import numpy as np

import recurrent_jax as rj
from tests.support import F32, FP8


def ones(*shape, dtype=F32):
    return np.ones(shape, dtype)


PAGING = {"pages": 3, "page_size": 4, "pages_per_request": 2}
PLAN = rj.plan_batch(
    [5],
    slots=[1],
    page_table=[[0, 2]],
    capacity=rj.Capacity(tokens=6, requests=2, slots=3, **PAGING),
)
BARE = rj.plan_batch([5], capacity=rj.Capacity(tokens=6, requests=2))
CONV = {"x": ones(6, 8), "weight": ones(8, 4), "pool": ones(3, 3, 8), "plan": PLAN}
SSD = {"x": ones(6, 4, 2), "dt": ones(6, 4), "A": ones(4), "B": ones(6, 2, 5), "C": ones(6, 2, 5)}
KV = {"k": ones(6, 2, 8), "v": ones(6, 2, 3)}
CACHES = {"k_cache": ones(3, 4, 2, 8), "v_cache": ones(3, 4, 2, 3), "plan": PLAN}
FP8_CACHES = {name: CACHES[name].astype(FP8) for name in ("k_cache", "v_cache")}
DELTA = {
    "q": ones(6, 2, 5),
    "k": ones(6, 2, 5),
    "v": ones(6, 4, 2),
    "gate": ones(6, 4),
    "beta": ones(6, 4),
}
CHUNKS = rj.plan_mla_chunks([5], capacity=PLAN.capacity)
LATENT = {"q": ones(6, 4, 8), "cache": ones(3, 4, 9), "rank": 6, "scale": 1.0}
PROJECTED = {
    "q": ones(6, 4, 5),
    "up_projection": ones(6, 4, 7),
    "cache": ones(3, 4, 9),
    "rope_dim": 2,
}
ROWS = {"rows": [[0, 1]] * 6}
CONV_PAGING = {"conv_pages": 4, "conv_page_size": 2, "conv_pages_per_request": 3, "conv_width": 4}
QKVR = {
    "qkvr": ones(6, 76),
    **dict.fromkeys(("k_weight", "v_weight"), ones(16, 4)),
    **dict.fromkeys(("q_norm", "k_norm"), ones(8)),
    "rel_proj": ones(3, 5),
    "conv_cache": ones(4, 2, 2, 20),
    **dict.fromkeys(("k_cache", "v_cache"), ones(3, 4, 2, 8)),
    "plan": rj.plan_batch(
        [5],
        page_table=[[0, 2]],
        conv_table=[[0, 1, 3]],
        capacity=rj.Capacity(tokens=6, requests=2, **PAGING, **CONV_PAGING),
    ),
    "heads": 4,
}
METADATA = QKVR["plan"].token_metadata
VALID = {
    rj.write_latent_cache: {
        "latent": ones(6, 6),
        "rope_key": ones(6, 2),
        "cache": ones(3, 4, 9),
        "plan": PLAN,
    },
    rj.latent_attention: LATENT | {"plan": PLAN},
    rj.mla_decode: PROJECTED | {"plan": PLAN},
    rj.mla_prefill: PROJECTED | {"plan": PLAN, "chunks": CHUNKS},
    rj.sparse_mla_indices: {
        "q": ones(6, 4, 8),
        "weights": ones(6, 4),
        "cache": ones(3, 4, 9),
        "plan": PLAN,
        "top_k": 2,
    },
    rj.sparse_mla_rows: {"indices": [[0, 1]], "owners": [0], "page_table": [[2]], "page_size": 4},
    rj.sparse_latent_attention: LATENT | ROWS,
    rj.sparse_mla: PROJECTED | ROWS,
    rj.qkvr_prep: QKVR,
    rj.relative_attention: {"q": ones(6, 4, 8), "rel": ones(6, 4, 5), **CACHES},
    rj.delta_rule: {name: x[None] for name, x in DELTA.items()},
    rj.delta_rule_prefill: DELTA | {"pool": ones(3, 4, 2, 5), "plan": PLAN},
    rj.causal_conv: {"x": ones(1, 6, 8), "weight": ones(8, 4)},
    rj.conv_prefill: CONV,
    rj.packed_conv: {"x": ones(6, 8), "weight": ones(8, 4), "plan": BARE},
    rj.packed_ssd: SSD | {"plan": BARE},
    rj.packed_delta_rule: DELTA | {"plan": BARE},
    rj.ssd: {name: x if name == "A" else x[None] for name, x in SSD.items()},
    rj.ssd_prefill: SSD | {"pool": ones(3, 4, 2, 5), "plan": PLAN},
    rj.ssd_state_passing: {"states": ones(2, 4, 9), "dA_cumsum": ones(4, 2, 8), "seq_idx": [0, 1]},
    rj.gated_rms_norm: {"x": ones(6, 8), "gate": ones(6, 8), "weight": ones(8)},
    rj.attention: {"q": ones(1, 6, 4, 8), "k": KV["k"][None], "v": KV["v"][None]},
    rj.packed_attention: {"q": ones(6, 4, 8), **KV, "plan": PLAN},
    rj.paged_attention: {"q": ones(6, 4, 8), **CACHES},
    rj.write_kv_cache: KV | CACHES,
}
