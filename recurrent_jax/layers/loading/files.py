"""Finds a checkpoint's files, in a folder or on the Hugging Face Hub."""

import contextlib
import importlib
import json
import os
from pathlib import Path, PureWindowsPath
from types import ModuleType
from typing import Any

CONFIG = "config.json"


def optional_module(name: str) -> ModuleType:
    try:
        return importlib.import_module(name)
    except ImportError as error:
        raise ImportError(f"loading needs {name}: install recurrent-jax's `load` extra") from error


def inner_name(what: str, name: object) -> str:
    """Refuses a file name that leads out of the checkpoint's folder.

    Only the name is judged, since the Hub's cache links each file to a blob in another folder.
    """
    if not isinstance(name, str) or not name:
        raise TypeError(f"{what} must be a file's name, got {name!r}")
    path = PureWindowsPath(name)  # It knows drives, and both kinds of slash.
    if path.anchor or ".." in path.parts:
        raise ValueError(f"{what} must name a file inside the checkpoint's folder, got {name!r}")
    return name


class Files:
    """A checkpoint's files. Those on the Hub are downloaded as needed, all from one commit."""

    def __init__(self, source: str | os.PathLike[str], revision: str | None) -> None:
        if not isinstance(source, str | os.PathLike) or source == "":
            raise TypeError(f"source must be a folder or a model's name, got {source!r}")
        path = Path(source).expanduser()
        if path.is_file():
            raise NotADirectoryError(f"{path} is a file: give the folder that holds {CONFIG}")
        self._commit: str | None = None  # A folder has none.
        if path.is_dir():
            if revision is not None:
                raise ValueError(f"revision is for a model's name, and {path} is a folder")
            self.source = str(path.absolute())
        elif isinstance(source, str):
            self.source, self._commit = source, _commit(source, revision)
        else:
            raise FileNotFoundError(f"there is no folder {path}")

    def path(self, name: str) -> Path:
        if (path := self.find(name)) is None:
            raise FileNotFoundError(f"{self.source} has no {name}")
        return path

    def find(self, name: str) -> Path | None:
        """Returns the file's path, or None if the checkpoint is known not to have the file."""
        inner_name("name", name)
        if self._commit:
            return _download(self.source, self._commit, name)
        path = Path(self.source, name)
        if path.is_file():
            return path
        if os.path.lexists(path):
            raise OSError(f"{path} is a folder or a broken link, and not a file")
        return None


def _commit(model: str, revision: str | None) -> str:
    """Returns the commit that `revision` stands for. The Hub's cache names a folder after it."""
    hub = optional_module("huggingface_hub")
    try:
        return Path(hub.hf_hub_download(model, CONFIG, revision=revision)).parent.name
    except hub.errors.GatedRepoError:  # A kind of RepositoryNotFoundError, but the model exists.
        raise
    except (
        hub.errors.HFValidationError,
        hub.errors.RepositoryNotFoundError,
        hub.errors.RevisionNotFoundError,
        hub.errors.RemoteEntryNotFoundError,
    ) as error:
        raise FileNotFoundError(
            f"{model} is not a folder, and the Hugging Face Hub has no {CONFIG} for it: {error}"
        ) from error


def _download(model: str, commit: str, name: str) -> Path | None:
    hub = optional_module("huggingface_hub")
    # `hf_hub_download` asks the Hub about an absent file every time. The cache may know already,
    # from an earlier answer or from the listing that `hf download` leaves.
    known = hub.try_to_load_from_cache(model, name, revision=commit)
    if known is not None:
        return Path(known) if isinstance(known, str) else None
    if _is_listed(hub, model, commit, name) is False:
        return None
    try:
        return Path(hub.hf_hub_download(model, name, revision=commit))
    except hub.errors.RemoteEntryNotFoundError:
        return None
    except OSError as error:
        cause = error.__cause__
        if isinstance(cause, hub.errors.HfHubHTTPError) and cause.response.status_code == 404:
            # A mirror's plain 404, which the client neither recognises nor remembers. A snapshot
            # puts the commit's listing in the cache, if the mirror has one.
            with contextlib.suppress(OSError):
                hub.snapshot_download(model, revision=commit, allow_patterns=CONFIG)
            if not _is_listed(hub, model, commit, name):
                return None
        error.add_note(f"The file was {name} of {model}.")
        raise


def _is_listed(hub: ModuleType, model: str, commit: str, name: str) -> bool | None:
    """Says whether the cached listing of the commit has the file; None without a listing."""
    try:
        return any(file.path == name for file in hub.get_cached_repo_tree(model, revision=commit))
    except hub.errors.CachedRepoTreeNotFoundError:
        return None


def read_json(path: Path) -> dict[str, Any]:
    def untag(entries: dict[str, Any]) -> Any:
        """Decodes the floats that transformers tags, such as ∞ in {"__float__": "Infinity"}."""
        return float(entries["__float__"]) if entries.keys() == {"__float__"} else entries

    try:
        content = json.loads(path.read_bytes(), object_hook=untag)
    except ValueError as error:
        raise ValueError(f"{path} is not valid JSON: {error}") from error
    if not isinstance(content, dict):
        raise ValueError(f"{path} must hold a JSON object, got {type(content).__name__}")
    return content
