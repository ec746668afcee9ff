"""A checkpoint's tokenizer and chat template."""

import datetime
import functools
import json
from collections.abc import Callable
from typing import Any

import jinja2.sandbox
import tokenizers

import recurrent_jax as rj


class Text:
    def __init__(self, pretrained: rj.layers.Pretrained) -> None:
        def read(name: str, parse: Callable[[str], Any], default: Any = None) -> Any:
            try:
                return parse(pretrained.file(name).read_text(encoding="utf-8"))
            except FileNotFoundError:
                if default is None:
                    raise
                return default
            except Exception as error:  # tokenizers raises nothing narrower.
                raise ValueError(f"{name} cannot be read: {error}") from error

        def entries(text: str) -> dict[str, Any]:
            return {**json.loads(text)}

        self.tokenizer = read("tokenizer.json", tokenizers.Tokenizer.from_str)
        config = read("tokenizer_config.json", entries, {})
        template = read("chat_template.jinja", str, "") or config.get("chat_template")
        if isinstance(template, list):
            template = {each["name"]: each["template"] for each in template}.get("default")
        self._template = template
        given = {name: config.get(name) or "" for name in ("bos_token", "eos_token")}
        self._special = {n: t["content"] if isinstance(t, dict) else t for n, t in given.items()}
        self.stop = {self.tokenizer.token_to_id(self._special["eos_token"])}
        for source in pretrained.config, read("generation_config.json", entries, {}):
            ends = source.get("eos_token_id")
            self.stop.update(ends if isinstance(ends, list) else [ends])
        self.stop.discard(None)

    @functools.cached_property
    def _chat(self) -> jinja2.Template:
        jinja = jinja2.sandbox.SandboxedEnvironment(trim_blocks=True, lstrip_blocks=True)
        return jinja.from_string(self._template)

    def encode(self, prompt: str) -> list[int]:
        """The prompt as a user's turn, if the model has a chat template."""
        if self._template:
            try:
                prompt = self._chat.render(
                    messages=[{"role": "user", "content": prompt}],
                    add_generation_prompt=True,
                    strftime_now=datetime.datetime.now().strftime,
                    **self._special,
                )
            except jinja2.TemplateError as error:
                raise ValueError(f"the chat template fails: {error}") from error
        return list(self.tokenizer.encode(prompt, add_special_tokens=not self._template).ids)

    def speller(self) -> Callable[[int], str]:
        """Turns one answer's tokens into text. A character may span several."""
        stream = tokenizers.decoders.DecodeStream(skip_special_tokens=True)
        return lambda token: stream.step(self.tokenizer, token) or ""
