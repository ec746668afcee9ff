"""What an unfinished run has measured, kept on disk so that `--resume` can go on from it."""

import json
from collections.abc import Iterable
from pathlib import Path
from typing import Any


class Progress:
    """`setting` describes the machine and the timer. With no path, nothing is kept on disk."""

    def __init__(self, path: Path | None, setting: dict[str, Any], *, resume: bool) -> None:
        self._path = path
        self._saved: dict[str, dict[str, Any]] = {"setting": setting}
        if path is None or not path.exists():
            if resume:
                raise ValueError(f"there is no unfinished run to resume in {path or 'a printout'}")
            return
        if not resume:
            raise ValueError(f"{path} holds an unfinished run: pass --resume, or delete it")
        self._saved = json.loads(path.read_text(encoding="utf-8"))
        if self._saved["setting"] != setting:
            raise ValueError(f"{path} is from {self._saved['setting']}, and this is {setting}")

    def __getitem__(self, part: str) -> dict[str, Any]:
        return self._saved.setdefault(part, {})

    def missing(self, part: str, names: Iterable[str]) -> list[str]:
        return [name for name in names if name not in self[part]]

    def add(self, part: str, results: Iterable[tuple[str, Any]]) -> None:
        for name, result in results:
            self[part][name] = result
            if self._path:
                save(self._path, json.dumps(self._saved, indent=1))

    def finish(self) -> None:
        if self._path:
            self._path.unlink(missing_ok=True)


def save(path: Path, text: str) -> None:
    """A run that is killed leaves the old file or the new one, and never half of one."""
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(path.name + ".new")
    draft.write_text(text + "\n", encoding="utf-8")
    draft.replace(path)


def save_rows(path: Path, rows: dict[str, Any]) -> None:
    """Saves JSON with a line for each row."""
    lines = (f" {json.dumps(name)}: {json.dumps(row)}" for name, row in rows.items())
    save(path, "{\n" + ",\n".join(lines) + "\n}")
