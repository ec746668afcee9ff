"""A small Llama checkpoint, saved as transformers would."""

import json

import numpy as np
from safetensors.numpy import save_file

Q = "model.layers.0.self_attn.q_proj.weight"
INDEX = "model.safetensors.index.json"


def llama(hidden=16):
    config = {"model_type": "llama", "hidden_size": hidden, "num_hidden_layers": 2}
    config |= {"num_attention_heads": 2, "num_key_value_heads": 2}
    rng = np.random.default_rng(0)
    names = (f"model.layers.{i}.self_attn.{x}_proj.weight" for i in (0, 1) for x in "qkvo")
    return config, {name: rng.standard_normal((hidden, hidden), np.float32) for name in names}


def save(folder, config, tensors, sharded=False):
    folder.mkdir(exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config))
    if not sharded:
        save_file(tensors, folder / "model.safetensors")
        return folder
    shards = {name: f"part-{i}.safetensors" for i, name in enumerate(tensors)}
    for name, shard in shards.items():
        save_file({name: tensors[name]}, folder / shard)
    (folder / INDEX).write_text(json.dumps({"weight_map": shards}))
    return folder
