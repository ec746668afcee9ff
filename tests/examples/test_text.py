"""Prompts become the tokens that transformers gives them, or an error that names the cause."""

import json

import pytest
import tokenizers
from huggingface_hub import errors

import recurrent_jax as rj
from examples.serving.__main__ import main
from examples.serving.text import Text
from tests.examples.letters import checkpoint
from tests.layers.hub import MODEL, serving

pytestmark = [pytest.mark.serving, pytest.mark.transformers]

TOKENS = ["<s>", "</s>", "é", *map(chr, range(32, 127)), "\n"]
CONFIG, TEMPLATE = "tokenizer_config.json", "chat_template.jinja"


def characters():
    """A token for each character."""
    tokenizer = tokenizers.Tokenizer(
        tokenizers.models.BPE({token: i for i, token in enumerate(TOKENS)}, [])
    )
    tokenizer.add_special_tokens(TOKENS[:2])
    tokenizer.post_processor = tokenizers.processors.TemplateProcessing(
        "<s> $A", special_tokens=[("<s>", 0)]
    )
    return tokenizer


def folder_of(folder, files, tokenizer=None):
    saved = {"tokenizer.json": (tokenizer or characters()).to_str()} | files
    checkpoint(folder)
    for name, content in saved.items():
        text = content if isinstance(content, str) else json.dumps(content)
        (folder / name).write_text(text, encoding="utf-8")
    return str(folder)


def prompt_of(source, prompt):
    return "".join(TOKENS[i] for i in Text(rj.layers.Pretrained(source)).encode(prompt))


@pytest.mark.parametrize(
    ("files", "expected"),
    [
        ({}, "<s>é<"),
        ({CONFIG: {"chat_template": "b{{ messages[0].content }}"}}, "bé<"),
        ({CONFIG: {"chat_template": [{"name": "default", "template": "b"}]}}, "b"),
        ({CONFIG: {"chat_template": "b"}, TEMPLATE: "c"}, "c"),
        ({TEMPLATE: "\ufeffa\r\nb"}, "a\nb"),
        ({TEMPLATE: "{{ strftime_now('d') }}"}, "d"),
        ({TEMPLATE: "a{% if tools is not none or documents is not none %}b{% endif %}"}, "a"),
        ({TEMPLATE: "{{ messages[0] | tojson }}"}, '{"role": "user", "content": "é<"}'),
        ({TEMPLATE: "{% for c in 'ab' %}{{ c }}{% break %}{% endfor %}"}, "a"),
        ({TEMPLATE: "{% generation %}a{% endgeneration %}"}, "a"),
        ({TEMPLATE: "{{ bos_token }}a", "special_tokens_map.json": {"bos_token": "<s>"}}, "<s>a"),
        (
            {TEMPLATE: "{{ pad_token }}{{ bos_token is defined }}", CONFIG: {"pad_token": "</s>"}},
            "</s>False",
        ),
    ],
)
def test_chat_templates(tmp_path, files, expected):
    assert prompt_of(folder_of(tmp_path, files), "é<") == expected


@pytest.mark.parametrize("files", [{}, {TEMPLATE: "<s>{{ messages[0].content }}"}])
def test_a_prompt_is_neither_cut_nor_padded(tmp_path, files):
    tokenizer = characters()
    tokenizer.enable_truncation(4)
    tokenizer.enable_padding(length=16, pad_id=1, pad_token="</s>")
    folder = folder_of(tmp_path, files | {CONFIG: {"model_max_length": 4}}, tokenizer)
    assert prompt_of(folder, "Why is it so?") == "<s>Why is it so?"


def test_every_file_may_name_end_tokens(tmp_path):
    files = {"special_tokens_map.json": {"eos_token": {"content": "</s>"}}}
    files |= {"generation_config.json": {"eos_token_id": [0, 5]}}
    assert Text(rj.layers.Pretrained(folder_of(tmp_path, files))).stop == {0, 1, 5}


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"tokenizer.json": '{"ver'}, "tokenizer.json cannot be read"),
        ({CONFIG: "[]"}, "tokenizer_config.json cannot be read"),
        ({"special_tokens_map.json": "{"}, "special_tokens_map.json cannot be read"),
        (
            {"generation_config.json": {"eos_token_id": "2"}},
            "generation_config.json's eos_token_id",
        ),
        ({TEMPLATE: "{% if %}"}, "the chat template fails"),
        ({TEMPLATE: "{{ raise_exception('no system turn') }}"}, "template fails: no system turn"),
        ({TEMPLATE: ""}, "the chat template gives no tokens"),
    ],
)
def test_a_fault_in_a_file_is_named(tmp_path, files, message):
    with pytest.raises(SystemExit, match=message):
        main(["a", "--model", folder_of(tmp_path, files)])


@pytest.mark.parametrize(
    "name", [TEMPLATE, CONFIG, "special_tokens_map.json", "generation_config.json"]
)
def test_a_failed_download_loses_no_file(tmp_path, name):
    files = {TEMPLATE: "{{ bos_token }}b", "special_tokens_map.json": {"bos_token": "<s>"}}
    folder_of(tmp_path / "model", files)
    with serving(tmp_path) as hub:
        hub.failing[name] = 503, ""
        with pytest.raises(errors.LocalEntryNotFoundError):
            prompt_of(MODEL, "a")
        with pytest.raises(SystemExit, match=name):
            main(["a", "--model", MODEL])
        hub.failing.clear()
        assert prompt_of(MODEL, "a") == "<s>b"
        hub.asked.clear()
        assert prompt_of(MODEL, "a") == "<s>b"
        assert hub.asked == ["config.json"]
