"""Whole models in the serving example, against transformers."""

import importlib

import numpy as np
import pytest

import recurrent_jax as rj
from examples.serving import __main__ as command
from examples.serving import loading
from examples.serving.engine import Engine, Settings

pytestmark = [pytest.mark.transformers, pytest.mark.serving, pytest.mark.slow]


def greedy(theirs, prompt, steps, **options):
    torch = importlib.import_module("torch")
    options |= {"do_sample": False, "max_new_tokens": steps, "eos_token_id": [], "pad_token_id": 0}
    tokens = torch.tensor([prompt])
    tokens = theirs.generate(tokens, attention_mask=torch.ones_like(tokens), **options)
    return tokens[0, len(prompt) :].tolist()


def served(source, prompts, steps):
    settings = Settings(tokens=48, requests=3, context=96, pages=18, slots=12)
    engine = Engine(*loading.load(rj.layers.Pretrained(source)), settings)
    requests = [engine.submit(prompt, steps) for prompt in prompts]
    list(engine.stream())
    return [request.output for request in requests]


@pytest.mark.parametrize("name", ["qwen3_5", "mamba2", "nemotron_h", "granite"])
def test_a_recurrent_checkpoint_gives_the_same_tokens(tmp_path, name):
    theirs = importlib.import_module("tests.layers.tiny_models").build(name)
    theirs.save_pretrained(tmp_path)
    prompts = [np.random.default_rng(n).integers(96, size=n).tolist() for n in (3, 60, 17)]
    # With a cache, transformers' Mamba-2 leaves `time_step_limit` out of its decode steps.
    expected = [greedy(theirs, prompt, 12, use_cache=False) for prompt in prompts]
    assert served(tmp_path, prompts, 12) == expected


def test_smollm2_gives_the_same_tokens_and_streams_their_text(capsys):
    transformers = importlib.import_module("transformers")
    theirs = transformers.AutoModelForCausalLM.from_pretrained(command.MODEL, dtype="float32")
    tokenizer = transformers.AutoTokenizer.from_pretrained(command.MODEL)
    chats = ([{"role": "user", "content": prompt}] for prompt in command.PROMPTS)
    prompts = [
        tokenizer.apply_chat_template(c, add_generation_prompt=True).input_ids for c in chats
    ]
    expected = [greedy(theirs, prompt, 32) for prompt in prompts]
    assert [len(tokens) for tokens in expected] == [32, 32, 32]
    assert served(command.MODEL, prompts, 32) == expected

    command.main([command.PROMPTS[0], "--max-new", "6"])
    assert f"\n{tokenizer.decode(expected[0][:6])}\n" in capsys.readouterr().out
