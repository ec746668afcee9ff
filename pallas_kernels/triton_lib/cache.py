"""The folder that keeps generated source and compiled kernels between processes."""

import contextlib
import os
import uuid
from pathlib import Path


def folder() -> Path:
    root = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    return Path(root, "recurrent-jax")


def read(name: str) -> bytes:
    """Returns a saved file's contents, which are empty if it cannot be read."""
    with contextlib.suppress(OSError):
        return (folder() / name).read_bytes()
    return b""


def save(name: str, contents: bytes) -> None:
    """Writes a file, of which other processes see all or none. A read-only folder saves nothing."""
    with contextlib.suppress(OSError):
        folder().mkdir(mode=0o700, parents=True, exist_ok=True)
        partial = folder() / f"{name}.{uuid.uuid4().hex}.partial"
        partial.write_bytes(contents)
        partial.replace(folder() / name)
