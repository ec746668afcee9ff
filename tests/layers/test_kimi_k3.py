"""Kimi-K3's mixers, against a float64 reading of vLLM 0.35's. transformers has no such model."""

import numpy as np
import pytest

import recurrent_jax as rj
from tests.layers import small, stepping
from tests.layers.checkpoints import save
from tests.oracles import sigmoid

pytestmark = pytest.mark.slow

HIDDEN, HEADS, DIM, BOUND, EPS = small.HIDDEN, 3, 16, -0.5, 0.01
RANK, Q_RANK, NOPE, ROPE, V = 24, 20, 16, 8, 12
TEXT = {
    **{"model_type": "kimi_linear", "hidden_size": HIDDEN, "num_hidden_layers": 2},
    **{"hidden_act": "situ", "rms_norm_eps": EPS, "num_attention_heads": HEADS},
    **{"kv_lora_rank": RANK, "q_lora_rank": Q_RANK, "v_head_dim": V, "mla_use_nope": True},
    **{"qk_nope_head_dim": NOPE, "qk_rope_head_dim": ROPE, "mla_use_output_gate": True},
    "linear_attn_config": {
        **{"kda_layers": [1], "full_attn_layers": [2], "num_heads": HEADS, "head_dim": DIM},
        **{"short_conv_kernel_size": 4, "gate_lower_bound": BOUND, "use_full_rank_gate": True},
    },
}
INNER = HEADS * DIM
KDA = {
    **dict.fromkeys(("q_proj", "k_proj", "v_proj", "g_proj"), (INNER, HIDDEN)),
    **dict.fromkeys(("q_conv1d", "k_conv1d", "v_conv1d"), (INNER, 1, 4)),
    **{"f_a_proj": (DIM, HIDDEN), "f_b_proj": (INNER, DIM), "b_proj": (HEADS, HIDDEN)},
    **{"o_norm": (DIM,), "o_proj": (HIDDEN, INNER), "dt_bias": (INNER,), "A_log": (HEADS + 1,)},
}
MLA = {
    **{"q_a_proj": (Q_RANK, HIDDEN), "q_a_layernorm": (Q_RANK,), "kv_a_layernorm": (RANK,)},
    **{"q_b_proj": (HEADS * (NOPE + ROPE), Q_RANK), "kv_a_proj_with_mqa": (RANK + ROPE, HIDDEN)},
    **{"kv_b_proj": (HEADS * (NOPE + V), RANK), "g_proj": (HEADS * V, HIDDEN)},
    "o_proj": (HIDDEN, HEADS * V),
}


def rms(x, gain, eps):
    return gain * x / np.sqrt((x * x).mean(-1, keepdims=True) + eps)


def kda(w, x):
    def stream(name):
        padded = np.pad(x @ w[f"{name}_proj"].T, ((3, 0), (0, 0)))
        u = sum(padded[i : i + len(x)] * w[f"{name}_conv1d"][:, 0, i] for i in range(4))
        return (u * sigmoid(u)).reshape(-1, HEADS, DIM)

    q, k, v = map(stream, "qkv")
    q, k = (u / np.sqrt((u * u).sum(-1, keepdims=True) + 1e-6) for u in (q, k))
    gate = (x @ w["f_a_proj"].T @ w["f_b_proj"].T + w["dt_bias"]).reshape(-1, HEADS, DIM)
    decay = np.exp(BOUND * sigmoid(np.exp(w["A_log"][:HEADS, None]) * gate))
    beta, state, y = sigmoid(x @ w["b_proj"].T), np.zeros((HEADS, DIM, DIM)), []
    for t in range(len(x)):
        state *= decay[t, :, None]
        update = beta[t, :, None] * (v[t] - np.einsum("hvk,hk->hv", state, k[t]))
        state += update[..., None] * k[t, :, None]
        y.append(np.einsum("hvk,hk->hv", state, q[t]) / DIM**0.5)
    normed = rms(np.array(y), w["o_norm"], 1e-5).reshape(len(x), -1)
    return (normed * sigmoid(x @ w["g_proj"].T)) @ w["o_proj"].T


def mla(w, x):
    q = rms(x @ w["q_a_proj"].T, w["q_a_layernorm"], EPS) @ w["q_b_proj"].T
    latent, shared = np.split(x @ w["kv_a_proj_with_mqa"].T, [RANK], axis=-1)
    expanded = rms(latent, w["kv_a_layernorm"], EPS) @ w["kv_b_proj"].T
    k, v = np.split(expanded.reshape(len(x), HEADS, -1), [NOPE], axis=-1)
    k = np.concatenate([k, shared[:, None].repeat(HEADS, 1)], axis=-1)
    scores = np.einsum("thd,shd->hts", q.reshape(k.shape), k) / (NOPE + ROPE) ** 0.5
    weights = np.tril(np.exp(scores))
    y = np.einsum("hts,shv->thv", weights / weights.sum(-1, keepdims=True), v).reshape(len(x), -1)
    return (y * sigmoid(x @ w["g_proj"].T)) @ w["o_proj"].T


@pytest.mark.parametrize(("index", "shapes", "formula"), [(0, KDA, kda), (1, MLA, mla)])
def test_dense_and_steps_match(tmp_path, index, shapes, formula):
    rng = np.random.default_rng(0)
    w = {
        name: rng.standard_normal(shape, np.float32) / (shape[1] ** 0.5 if len(shape) == 2 else 1)
        for name, shape in shapes.items()
    }
    module = f"language_model.model.layers.{index}.self_attn"
    tensors = {
        f"{module}.{n}{'.weight' * (n not in ('A_log', 'dt_bias'))}": x for n, x in w.items()
    }
    save(tmp_path, {"model_type": "kimi_k3", "text_config": TEXT}, tensors)
    pretrained, inputs = rj.layers.Pretrained(tmp_path), small.sequences()
    layer, weights = pretrained.layers[index], pretrained.weights(index)

    wide = {name: np.float64(x) for name, x in w.items()}
    expected = np.concatenate([formula(wide, np.float64(x)) for x in inputs])
    step, cache = stepping.jitted_step(layer, "auto"), stepping.dirty_cache(layer)
    served, _ = stepping.serve(step, weights, cache, inputs, stepping.CHUNKED)
    dense = stepping.jitted_dense(layer)(weights, inputs[0][None])[0]
    assert expected.std() > 0.1
    np.testing.assert_allclose(np.concatenate(served), expected, rtol=0, atol=1e-4)
    np.testing.assert_allclose(dense, expected[: len(dense)], rtol=0, atol=1e-4)
