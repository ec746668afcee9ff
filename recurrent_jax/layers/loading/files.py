"""Finds a checkpoint's files, in a folder or on the Hugging Face Hub."""

import importlib
import json
import os
from pathlib import Path
from types import ModuleType
from typing import Any

CONFIG = "config.json"


def optional_module(name: str) -> ModuleType:
    try:
        return importlib.import_module(name)
    except ImportError as error:
        raise ImportError(f"loading needs {name}: install recurrent-jax's `load` extra") from error


class Files:
    """A model's files are downloaded one by one as they are needed, all from one commit."""

    def __init__(self, source: str | os.PathLike[str], revision: str | None) -> None:
        if not isinstance(source, str | os.PathLike) or source == "":
            raise TypeError(f"source must be a folder or a model's name, got {source!r}")
        self._source, self._revision = os.fspath(source), revision
        path = Path(source).expanduser()
        if path.is_file():
            raise NotADirectoryError(f"{path} is a file: give the folder that holds {CONFIG}")
        self._folder = path if path.is_dir() else None
        if self._folder and revision is not None:
            raise ValueError(f"revision is for a model's name, and {path} is a folder")
        if not self._folder:
            if not isinstance(source, str):
                raise FileNotFoundError(f"there is no folder {path}")
            self._revision = self.path(CONFIG).parent.name

    def path(self, name: str) -> Path:
        if self._folder is None:
            return self._download(name)
        if not (self._folder / name).is_file():
            raise FileNotFoundError(f"{self._folder} has no {name}")
        return self._folder / name

    def _download(self, name: str) -> Path:
        hub = optional_module("huggingface_hub")
        try:
            return Path(hub.hf_hub_download(self._source, name, revision=self._revision))
        except (OSError, hub.errors.HFValidationError) as error:
            raise FileNotFoundError(
                f"{self._source} is not a folder, and the Hugging Face Hub did not give its "
                f"{name}: {error}"
            ) from error


def read_json(path: Path) -> dict[str, Any]:
    def untag(entries: dict[str, Any]) -> Any:
        """transformers writes ∞ as {"__float__": "Infinity"}."""
        return float(entries["__float__"]) if entries.keys() == {"__float__"} else entries

    try:
        content = json.loads(path.read_bytes(), object_hook=untag)
    except ValueError as error:
        raise ValueError(f"{path} is not valid JSON: {error}") from error
    if not isinstance(content, dict):
        raise ValueError(f"{path} must hold a JSON object, got {type(content).__name__}")
    return content
