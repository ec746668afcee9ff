"""Checkpoints in fp8 load as their dequantised twins, and other formats are refused by name."""

import jax
import ml_dtypes
import numpy as np
import pytest

import recurrent_jax as rj
from tests.layers.checkpoints import Q, llama, save
from tests.support import FP8

HIDDEN, BLOCK = 20, (8, 16)  # The blocks at both edges are partial.
ATTENTION = "model.layers.0.self_attn"
BLOCKS = {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": BLOCK}


def group(bits, targets=("Linear",), **weights):
    weights |= {"num_bits": bits, "type": "float"}
    return {"targets": targets, "weights": weights}


def grouped(method, *groups, **more):
    return {"quant_method": method, "config_groups": dict(enumerate(groups)), **more}


def quantised(tensors, suffix, shape, span, dtype=np.float32):
    """Stores each matrix in fp8, with scales of this shape that each cover `span` of it."""
    rng, stored, twin = np.random.default_rng(1), {}, {}
    for name, matrix in tensors.items():
        scales = np.asarray(rng.uniform(0.1, 4, shape)).astype(dtype)
        stored |= {name: matrix.astype(FP8), name + suffix: scales}
        grid = np.float32(scales).reshape(-(-len(matrix) // span[0]), -1)
        spread = np.kron(grid, np.ones(span, np.float32))[: len(matrix), : matrix.shape[1]]
        twin[name] = np.float32(stored[name]) * spread
    return stored, twin


def load(folder, tensors, quantisation=None, config=None, **options):
    config = (config or llama(HIDDEN)[0]) | {"quantization_config": quantisation}
    return rj.layers.Pretrained(save(folder, config, tensors, sharded=True), **options)


@pytest.mark.parametrize(
    ("quantisation", "layout"),
    [
        (BLOCKS, ("_scale_inv", (3, 2), BLOCK)),
        (BLOCKS, ("_scale_inv", (3, 2), BLOCK, ml_dtypes.float8_e8m0fnu)),
        ({"quant_method": "fp8"}, ("_scale", (), (HIDDEN, HIDDEN))),
        (None, ("_scale", (1,), (HIDDEN, HIDDEN))),  # Some releases say nothing in their config.
        (
            grouped("compressed-tensors", group(8, group_size=-1)),
            ("_scale", (HIDDEN, 1), (1, HIDDEN), "bfloat16"),
        ),
        (grouped("compressed-tensors", group(8, block_structure=BLOCK)), ("_scale", (3, 2), BLOCK)),
    ],
)
def test_fp8_equals_its_dequantised_twin(tmp_path, quantisation, layout):
    stored, twin = quantised(llama(HIDDEN)[1], *layout)
    stored[f"{ATTENTION}.q_proj.input_scale"] = np.ones((), np.float32)
    ours, theirs = load(tmp_path / "fp8", stored, quantisation), load(tmp_path / "twin", twin)
    assert ours.layers == theirs.layers
    jax.tree.map(np.testing.assert_array_equal, ours.weights([0, 1]), theirs.weights([0, 1]))
    np.testing.assert_array_equal(ours.tensor(Q), twin[Q])


def test_blocks_are_found_for_the_interleaved_rows_of_a_fused_matrix(tmp_path):
    stored, twin = quantised({Q: llama(HIDDEN)[1][Q]}, "_scale_inv", (3, 2), BLOCK)
    layer = rj.layers.Attention(hidden=HIDDEN, heads=1, kv_heads=1, dim=HIDDEN // 2)
    odd = rj.layers.Source("q_proj.weight", rows=slice(1, None, 2))
    sources = dict.fromkeys(("q_proj", "k_proj", "v_proj"), odd) | {"out_proj": "o"}
    stored[f"{ATTENTION}.o"] = np.zeros((HIDDEN, HIDDEN // 2), np.float32)
    recipes = [rj.layers.Recipe(layer, ATTENTION, sources)]
    weights = load(tmp_path, stored, BLOCKS, recipes=lambda _: recipes).weights(0)
    np.testing.assert_array_equal(weights["k_proj"], twin[Q][1::2].T)


@pytest.mark.parametrize("names", [("k_scale", "v_scale"), ("k_proj.k_scale", "v_proj.v_scale")])
def test_the_scales_of_an_fp8_cache_become_weights(tmp_path, names):
    scales = {
        f"{ATTENTION}.{name}": np.float32([i + 2, 1][: i + 1]) for i, name in enumerate(names)
    }
    pretrained = load(tmp_path, llama(HIDDEN)[1] | scales)
    assert [layer.cache_scales for layer in pretrained.layers] == [True, False]
    assert [pretrained.weights(0)[name].tolist() for name in ("k_scale", "v_scale")] == [2, 3]


@pytest.mark.parametrize(
    ("scale", "quantisation", "message"),
    [
        (None, BLOCKS, f"no tensor {Q}_scale_inv or {Q}_scale"),
        (np.ones((2, 3), "f"), BLOCKS, rf"{Q}_scale_inv must have shape \(3, 2\)"),
        (np.ones((3, 2), "f"), None, "blocks need .*weight_block_size"),
        (np.full((3, 2), np.nan, "f"), BLOCKS, f"{Q}_scale_inv holds a scale that is not finite"),
    ],
)
def test_a_bad_scale_is_named(tmp_path, scale, quantisation, message):
    tensors = llama(HIDDEN)[1]
    tensors |= {Q: tensors[Q].astype(FP8)} | ({} if scale is None else {f"{Q}_scale_inv": scale})
    pretrained = load(tmp_path, tensors, quantisation)
    for read in (lambda: pretrained.weights(0), lambda: pretrained.tensor(Q)):
        with pytest.raises(ValueError, match=message):
            read()


@pytest.mark.parametrize(
    "quantisation",
    [
        {"quant_method": "mxfp4"},
        grouped("compressed-tensors", kv_cache_scheme={"num_bits": 8}),
        {"quant_method": "awq", "modules_to_not_convert": ["self_attn"]},
        {"quant_method": "gptq", "dynamic": {"-:.*attn.*": {}}},
        {
            "quant_method": "modelopt",
            "quant_algo": "NVFP4",
            "ignore": ["model.layers.*.self_attn*"],
        },
        grouped("compressed-tensors", group(4), ignore=["re:.*self_attn.*"]),
        grouped("modelopt", group(8, [f"{ATTENTION}.q_proj"]), group(4, ["model.layers.0.mlp"])),
    ],
)
def test_a_format_that_leaves_the_mixers_alone_needs_no_ignore(tmp_path, quantisation):
    tensors = llama(HIDDEN)[1] | {"model.layers.0.mlp.weight": np.ones(2, np.uint8)}
    pretrained = load(tmp_path, tensors, quantisation)
    np.testing.assert_array_equal(pretrained.weights(0)["q_proj"], tensors[Q].T)
    with pytest.raises(NotImplementedError, match=f"dtype U8.*{quantisation['quant_method']}"):
        pretrained.tensor("model.layers.0.mlp.weight")


@pytest.mark.parametrize(
    ("quantisation", "name"),
    [
        ({"quant_method": "awq", "modules_to_not_convert": ["q_proj", "attn"]}, "k_proj as 'awq'"),
        ({"quant_method": "bitnet"}, "bitnet"),  # Its stored weights may be plain floats.
        ({"quant_method": "modelopt", "quant_algo": "NVFP4"}, "modelopt NVFP4"),
        (grouped("compressed-tensors", group(4), format="nvfp4-pack"), "nvfp4-pack, 4-bit float"),
        (grouped("compressed-tensors", group(8, group_size=32)), "compressed-tensors, 8-bit"),
        (grouped("modelopt", group(4, ["model.layers.1.self_attn.o_proj"])), "1.self_attn.o_proj"),
        (grouped("compressed-tensors", group(8), transform_config={"a": 1}), "transform_config"),
    ],
)
def test_another_format_in_a_mixer_is_refused_at_once(tmp_path, quantisation, name):
    with pytest.raises(NotImplementedError, match=name):
        load(tmp_path, llama(HIDDEN)[1], quantisation)


def test_falcons_cache_holds_the_keys_that_its_scale_was_made_for(tmp_path):
    """Those include `key_multiplier`."""
    tensors = llama(HIDDEN)[1]
    config = {"model_type": "falcon_h1", "hidden_size": HIDDEN, "num_hidden_layers": 1}
    config |= {"num_attention_heads": 2, "num_key_value_heads": 2, "key_multiplier": 0.25}
    config |= {"mamba_d_ssm": 2, "mamba_n_heads": 1, "mamba_d_state": 1, "mamba_conv_bias": False}
    shapes = {
        "in_proj.weight": (7, HIDDEN),
        "conv1d.weight": (4, 1, 4),
        "out_proj.weight": (HIDDEN, 2),
    }
    shapes |= dict.fromkeys(("A_log", "D", "dt_bias"), 1)
    tensors |= {f"model.layers.0.mamba.{name}": np.ones(x, "f") for name, x in shapes.items()}
    _, weights = load(tmp_path, tensors, config=config).weights(0)
    np.testing.assert_array_equal(weights["k_proj"], tensors[f"{ATTENTION}.k_proj.weight"].T / 4)
