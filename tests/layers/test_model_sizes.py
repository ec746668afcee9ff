"""At published models' sizes, in bfloat16 on an H100, the layers take kernels. Nothing runs."""

import functools

import jax
import jax.numpy as jnp
import pytest

import recurrent_jax as rj
from benchmarks.offline import H100, tracing_for
from tests.layers.checkpoints import llama, save

pytestmark = [pytest.mark.slow, pytest.mark.mosaic, pytest.mark.usefixtures("as_if_triton")]

PAGING = {"slots": 64, "pages": 4096, "page_size": 64, "pages_per_request": 256}
PREFILL = rj.Capacity(tokens=8192, requests=8, **PAGING)
DECODE = rj.Capacity(tokens=8, requests=8, tokens_per_request=1, **PAGING)
MIXING = "ssd_prefill", "delta_rule_prefill", "paged_attention", "mla_prefill", "sparse_mla"


def gqa(model_type, hidden, heads, kv_heads, **more):
    sizes = {"hidden_size": hidden, "num_attention_heads": heads, "num_key_value_heads": kv_heads}
    return {"model_type": model_type, **sizes, **more}


def nemotron(hidden, heads, kv_heads, mamba_heads, **more):
    return gqa("nemotron_h", hidden, heads, kv_heads, mamba_num_heads=mamba_heads, **more)


K3 = {"num_heads": 96, "gate_lower_bound": -5.0, "use_full_rank_gate": True}
# Entries that equal transformers' defaults are left out.
MODELS = {
    "Qwen3-0.6B": gqa("qwen3", 1024, 16, 8),
    "Qwen3-30B-A3B": gqa("qwen3_moe", 2048, 32, 4, head_dim=128),
    "Qwen3-32B": gqa("qwen3", 5120, 64, 8),
    "Qwen3.5-27B": gqa("qwen3_5_text", 5120, 24, 4, linear_num_value_heads=48),
    "Qwen3.5-397B": gqa("qwen3_5_moe_text", 4096, 32, 2, linear_num_value_heads=64),
    "Llama-3.1-8B": gqa("llama", 4096, 32, 8),
    "gpt-oss-20b": {"model_type": "gpt_oss"},
    "DeepSeek-V3": {"model_type": "deepseek_v3"},
    "DeepSeek-V3.2": {"model_type": "deepseek_v32"},
    "GLM-5": {"model_type": "glm_moe_dsa"},
    "Kimi-K2": gqa("kimi_k2", 7168, 64, 64),
    "Kimi-K3": gqa(
        "kimi_linear",
        7168,
        96,
        96,
        q_lora_rank=1536,
        mla_use_output_gate=True,
        linear_attn_config=K3,
    ),
    "Nemotron-3-Nano": nemotron(2688, 32, 2, 64),
    "Nemotron-3-Super": nemotron(4096, 32, 2, 128),
    "Nemotron-3-Ultra": nemotron(8192, 64, 2, 256, time_step_limit=[0, 1e308]),
    "Nemotron-H-56B": nemotron(8192, 64, 8, 256, ssm_state_size=256),
}
# The others differ from one of these only in their numbers of heads.
TRACED = "Qwen3.5-27B", "gpt-oss-20b", "GLM-5", "Kimi-K3", "Nemotron-3-Ultra", "Nemotron-H-56B"


@functools.cache
def backends(layer, capacity):
    """A fall to `xla` warns, which fails the test."""
    weights = jax.eval_shape(lambda: layer.init_weights(jax.random.key(0), dtype=jnp.bfloat16))
    cache = jax.eval_shape(lambda: layer.init_cache(capacity, dtype=jnp.bfloat16))
    x = jax.ShapeDtypeStruct((capacity.tokens, layer.hidden), jnp.bfloat16)
    plan = rj.plan_batch([], computed=[], slots=[], page_table=[], capacity=capacity)
    with tracing_for(H100):
        return rj.backends_of(layer.step, weights, x, cache, plan)


def mixers(folder, model):
    pretrained = rj.layers.Pretrained(save(folder, MODELS[model], llama()[1]))
    return set(jax.tree.leaves(pretrained.layers))


def each():
    spare = [pytest.mark.spare]
    return [pytest.param(m, marks=spare * (m not in TRACED)) for m in MODELS]


@pytest.mark.parametrize("model", each())
def test_nothing_falls_to_xla(tmp_path, model):
    for layer in mixers(tmp_path, model):
        chosen = {x for capacity in (PREFILL, DECODE) for _, x in backends(layer, capacity)}
        assert chosen
        assert chosen <= {"pallas", "mosaic"}


@pytest.mark.parametrize("model", each())
def test_prefill_takes_the_hopper_kernels(tmp_path, model):
    for layer in mixers(tmp_path, model):
        assert {x for op, x in backends(layer, PREFILL) if op in MIXING} == {"mosaic"}
