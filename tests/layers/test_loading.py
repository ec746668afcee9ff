import json
import subprocess
import sys

import jax.numpy as jnp
import numpy as np
import pytest
from safetensors.numpy import save_file

import recurrent_jax as rj
from tests.layers.checkpoints import INDEX, Q, llama, save
from tests.support import FP8


@pytest.mark.parametrize("sharded", [False, True])
def test_tensors_arrive_whole_and_stack_in_order(tmp_path, sharded):
    config, tensors = llama()
    pretrained = rj.layers.Pretrained(save(tmp_path, config, tensors, sharded))
    assert pretrained.layers[0] == rj.layers.Attention(
        hidden=16, heads=2, kv_heads=2, dim=8, rope=rj.layers.Rope(dim=8)
    )
    np.testing.assert_array_equal(pretrained.tensor(Q), tensors[Q])
    stack = pretrained.weights([1, 0], dtype=jnp.bfloat16)
    np.testing.assert_array_equal(stack["q_proj"][1], tensors[Q].T.astype(jnp.bfloat16))


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({Q: None}, ValueError, f"has no tensor {Q}"),
        ({Q: np.zeros((16, 8), "f")}, ValueError, rf"{Q} must have shape \(16, 16\), got \(16, 8"),
        ({Q: np.zeros((16, 16), np.int8)}, NotImplementedError, f"{Q} has dtype I8"),
        ({Q: np.full((16, 16), 1e300)}, ValueError, f"{Q} has values past the range of float32"),
        ({f"{Q}_scale": np.ones(1, "f")}, ValueError, f"does not use {Q}_scale"),
    ],
)
def test_a_bad_tensor_is_named(tmp_path, changes, error, message):
    config, tensors = llama()
    save(tmp_path, config, {k: v for k, v in (tensors | changes).items() if v is not None})
    with pytest.raises(error, match=message):
        rj.layers.Pretrained(tmp_path).weights(0)


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"model_type": "gpt2"}, NotImplementedError, "model_type.* is 'gpt2'"),
        ({"attn_logit_softcapping": 50.0}, NotImplementedError, "attn_logit_softcapping"),
        ({"rope_scaling": {"rope_type": "dynamic", "factor": 2}}, NotImplementedError, "dynamic"),
        ({"quantization_config": {"bits": 4}}, NotImplementedError, "quantization_config"),
        ({"text_config": {"model_type": "gpt2"}}, NotImplementedError, "text_config.model_type"),
        ({"hidden_size": None}, ValueError, "hidden_size.* is missing"),
        ({"num_attention_heads": "two"}, TypeError, "num_attention_heads"),
    ],
)
def test_a_bad_option_is_named(tmp_path, changes, error, message):
    config, tensors = llama()
    with pytest.raises(error, match=message):
        rj.layers.Pretrained(save(tmp_path, config | changes, tensors))


def test_an_option_is_ignored_only_by_name(tmp_path):
    config, tensors = llama()
    save(tmp_path, config | {"first": 1, "second": 2}, tensors)
    with pytest.raises(NotImplementedError, match="second"):
        rj.layers.Pretrained(tmp_path, ignore=["first"])
    assert rj.layers.Pretrained(tmp_path, ignore=["first", "second"]).config == config


@pytest.mark.parametrize("keep", [0, 4, 40, -1])
@pytest.mark.parametrize("name", ["config.json", "model.safetensors", INDEX, "part-0.safetensors"])
def test_a_truncated_file_is_named(tmp_path, name, keep):
    path = save(tmp_path, *llama(), sharded=name != "model.safetensors") / name
    path.write_bytes(path.read_bytes()[:keep])
    with pytest.raises(ValueError, match=f"{name} is (truncated|not valid JSON)"):
        rj.layers.Pretrained(tmp_path).weights(0)


@pytest.mark.parametrize("name", ["config.json", INDEX, "part-0.safetensors"])
def test_a_missing_file_is_named(tmp_path, name):
    (save(tmp_path, *llama(), sharded=True) / name).unlink()
    with pytest.raises(FileNotFoundError, match=f"has no {name}"):
        rj.layers.Pretrained(tmp_path).weights(0)


def test_a_tensor_that_the_index_omits_is_named(tmp_path):
    config, tensors = llama()
    save(tmp_path, config, tensors, sharded=True)
    save_file({Q: tensors[Q], "stray": np.ones(1, "f")}, tmp_path / "part-0.safetensors")
    with pytest.raises(ValueError, match="omits stray of part-0"):
        rj.layers.Pretrained(tmp_path).weights(0)


def test_a_missing_folder_is_named(tmp_path):
    with pytest.raises(FileNotFoundError, match=r"no folder .*absent"):
        rj.layers.Pretrained(tmp_path / "absent")


@pytest.mark.parametrize(
    "name",
    ["../x.safetensors", "a/../../x.safetensors", "..\\x.safetensors", "C:x.safetensors", ""],
)
def test_a_file_outside_the_folder_is_refused(tmp_path, name):
    config, tensors = llama()
    save_file(tensors, tmp_path / "x.safetensors")
    name = name or str(tmp_path / "x.safetensors")
    folder = save(tmp_path / "model", config, tensors, sharded=True)
    with pytest.raises(ValueError, match="name must name a file inside"):
        rj.layers.Pretrained(folder).file(name)
    (folder / INDEX).write_text(json.dumps({"weight_map": dict.fromkeys(tensors, name)}))
    with pytest.raises(ValueError, match=f"{INDEX}'s entry for {Q} must name a file inside"):
        rj.layers.Pretrained(folder)
    save(folder, config | {"transformers_weights": name}, tensors)
    with pytest.raises(ValueError, match="transformers_weights must name a file inside"):
        rj.layers.Pretrained(folder)


def test_a_relative_folder_survives_a_change_of_directory(tmp_path, monkeypatch):
    config, tensors = llama()
    save(tmp_path / "model", config, tensors, sharded=True)
    monkeypatch.chdir(tmp_path)
    pretrained = rj.layers.Pretrained("model")
    monkeypatch.chdir(tmp_path / "model")
    np.testing.assert_array_equal(pretrained.tensor(Q), tensors[Q])


def test_a_broken_link_is_not_an_absent_file(tmp_path):
    pretrained = rj.layers.Pretrained(save(tmp_path, *llama()))
    assert pretrained.find("chat_template.jinja") is None
    (tmp_path / "chat_template.jinja").symlink_to("../blobs/gone")
    with pytest.raises(OSError, match=r"chat_template\.jinja is a folder or a broken link"):
        pretrained.find("chat_template.jinja")


@pytest.mark.parametrize("name", ["tuned.safetensors", "tuned.safetensors.index.json"])
@pytest.mark.parametrize("nested", [False, True])
def test_the_config_may_name_the_weights(tmp_path, name, nested):
    config, tensors = llama()
    config = ({"text_config": config} if nested else config) | {"transformers_weights": name}
    save(tmp_path, config, tensors)
    with pytest.raises(FileNotFoundError, match=f"has no {name}, which .*transformers_weights"):
        rj.layers.Pretrained(tmp_path)
    save_file({key: 2 * x for key, x in tensors.items()}, tmp_path / "tuned.safetensors")
    index = {"weight_map": dict.fromkeys(tensors, "tuned.safetensors")}
    (tmp_path / "tuned.safetensors.index.json").write_text(json.dumps(index))
    np.testing.assert_array_equal(rj.layers.Pretrained(tmp_path).tensor(Q), 2 * tensors[Q])


PEAK = """
import re, sys
from pathlib import Path
import recurrent_jax as rj

def kilobytes(field):
    return int(re.search(field + r":\\s+(\\d+)", Path("/proc/self/status").read_text())[1])

def load(folder):
    pretrained = rj.layers.Pretrained(folder)
    if sys.argv[3] == "layers":
        return [pretrained.weights(i) for i in range(2)]
    return pretrained.tensor([x for x in pretrained.names if "scale" not in x], dtype=sys.argv[4])

load(sys.argv[1])
before = kilobytes("VmRSS")
weights = load(sys.argv[2])
print(1024 * (kilobytes("VmHWM") - before), "torch" in sys.modules)
"""


@pytest.fixture(scope="module")
def small_and_large(tmp_path_factory):
    """The folders of two checkpoints, and the elements of each tensor in the second.

    The large one's first layer is in fp8.
    """
    root, (config, tensors) = tmp_path_factory.mktemp("checkpoints"), llama()
    config |= {"hidden_size": 4096}
    config["quantization_config"] = {"quant_method": "fp8", "weight_block_size": [128, 128]}
    wide, narrow = (np.ones((4096, 4096), dtype) for dtype in (np.float32, FP8))
    scales = {f"{name}_scale_inv": np.ones((32, 32), "f") for name in tensors if ".0." in name}
    tensors = {name: narrow if ".0." in name else wide for name in tensors} | scales
    return save(root / "warm", *llama()), save(root / "large", config, tensors), wide.size


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="reads the peak from /proc")
@pytest.mark.parametrize(
    ("what", "dtype", "most"),
    # Eight tensors, one more, and the blocks of 4 MiB that are being read. A stack has room for
    # the one in flight before it arrives.
    [
        ("layers", "float32", 9.25),
        pytest.param("stack", "float32", 10.5, marks=pytest.mark.spare),
        ("stack", "bfloat16", 11),
    ],
)
def test_loading_holds_at_most_one_tensor_twice_and_needs_no_torch(
    small_and_large, monkeypatch, what, dtype, most
):
    monkeypatch.setenv("JAX_PLATFORMS", "cpu")
    *folders, elements = small_and_large
    grown, torch = subprocess.check_output(
        [sys.executable, "-c", PEAK, *folders, what, dtype], text=True
    ).split()
    assert 7 < int(grown) / (elements * jnp.dtype(dtype).itemsize) < most
    assert torch == "False"
