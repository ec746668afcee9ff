"""A checkpoint's tokenizer and chat template, as transformers reads them."""

import importlib
import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jinja2
import tokenizers

import recurrent_jax as rj

_SETTINGS = "tokenizer_config.json", "special_tokens_map.json", "added_tokens.json"


class Text:
    """Turns prompts into tokens, and tokens into text. `stop` holds those that end an answer."""

    def __init__(self, pretrained: rj.layers.Pretrained) -> None:
        # `pretrained` brings all the files into one folder, from the commit of the weights.
        path = pretrained.file("tokenizer.json")
        _read(path, tokenizers.Tokenizer.from_str)
        for name in _SETTINGS:
            _entries(pretrained, name)  # transformers' own errors do not name a malformed file.
        template = pretrained.find("chat_template.jinja")
        options = {"chat_template": _read(template, str)} if template else {}
        transformers = importlib.import_module("transformers")  # It is slow, so only on demand.
        self.tokenizer = transformers.PreTrainedTokenizerFast.from_pretrained(
            path.parent, local_files_only=True, **options
        )

        self.stop = {self.tokenizer.eos_token_id} - {None}
        self.stop |= _end_tokens("config.json", pretrained.config)
        for name in ("config.json", "generation_config.json"):
            self.stop |= _end_tokens(name, _entries(pretrained, name))

    def encode(self, prompt: str) -> list[int]:
        """The whole prompt; as a user's turn, if the model has a chat template."""
        if self.tokenizer.chat_template is None:
            return list(self.tokenizer(prompt).input_ids)
        chat = [{"role": "user", "content": prompt}]
        try:
            encoded = self.tokenizer.apply_chat_template(chat, add_generation_prompt=True)
        except (jinja2.TemplateError, TypeError) as error:
            raise ValueError(f"the chat template fails: {error}") from error
        if not encoded.input_ids:
            raise ValueError(f"the chat template gives no tokens for {prompt!r}")
        return list(encoded.input_ids)

    def speller(self) -> Callable[[int], str]:
        """Turns one answer's tokens into text. A character may span several."""
        stream = tokenizers.decoders.DecodeStream(skip_special_tokens=True)
        return lambda token: stream.step(self.tokenizer.backend_tokenizer, token) or ""


def _read(path: Path, parse: Callable[[str], Any]) -> Any:
    try:
        return parse(path.read_text(encoding="utf-8-sig"))
    except Exception as error:  # tokenizers raises nothing narrower.
        raise ValueError(f"{path} cannot be read: {error}") from error


def _entries(pretrained: rj.layers.Pretrained, name: str) -> dict[str, Any]:
    """A JSON object, which is empty if the checkpoint has no such file."""
    path = pretrained.find(name)
    return _read(path, lambda text: {**json.loads(text)}) if path else {}


def _end_tokens(name: str, entries: dict[str, Any]) -> set[int]:
    given = entries.get("eos_token_id")
    ends = given if isinstance(given, list) else [] if given is None else [given]
    if any(type(end) is not int for end in ends):
        raise ValueError(f"{name}'s eos_token_id must be an integer or a list, got {given!r}")
    return set(ends)
