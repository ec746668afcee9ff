"""A whole model's checkpoint, with a tokenizer of four letters."""

import json

import numpy as np
import tokenizers

from tests.layers.checkpoints import llama, save

LETTERS = "abcd"


def checkpoint(folder, config=(), tensors=(), files=()):
    """A Llama whose layers add nothing, and whose head gives the following letter."""
    own, arrays = llama()
    arrays = {name: 0 * x for name, x in arrays.items()}
    shapes = {"input_layernorm": 16, "post_attention_layernorm": 16, "mlp.down_proj": (16, 4)}
    shapes |= {"mlp.gate_proj": (4, 16), "mlp.up_proj": (4, 16)}
    for i in range(2):
        arrays |= {f"model.layers.{i}.{n}.weight": np.zeros(s, "f") for n, s in shapes.items()}
    table = np.eye(4, 16, dtype="f")
    arrays |= {"model.embed_tokens.weight": table, "lm_head.weight": np.roll(table, 1, axis=0)}
    arrays |= {"model.norm.weight": np.ones(16, "f")}
    own |= {"vocab_size": 4, "intermediate_size": 4}
    save(folder, own | dict(config), arrays | dict(tensors))
    letters = tokenizers.models.BPE({letter: i for i, letter in enumerate(LETTERS)}, [])
    tokenizer = tokenizers.Tokenizer(letters)
    tokenizer.decoder = tokenizers.decoders.Fuse()
    tokenizer.save(str(folder / "tokenizer.json"))
    for name, content in dict(files).items():
        (folder / name).write_text(content if isinstance(content, str) else json.dumps(content))
    return str(folder)
