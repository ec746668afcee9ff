"""A stand-in for the Hugging Face Hub on a loopback port, with one model."""

import contextlib
import hashlib
import http.server
import json
import threading
import time

import pytest
from huggingface_hub import constants

MODEL, COMMIT = "tests/tiny", "c0ffee" + "0" * 34


class Handler(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        status, headers, body = self.server.answer(self.path.partition("?")[0])
        self.send_response(status)
        for name, value in (headers | {"Content-Length": len(body)}).items():
            self.send_header(name, str(value))
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    do_HEAD = do_GET

    def log_message(self, *_):
        pass


class Hub(http.server.ThreadingHTTPServer):
    """Serves `folder` as `MODEL`. `failing` maps a file's name to its status and error code."""

    def __init__(self, folder):
        super().__init__(("127.0.0.1", 0), Handler)
        self.folder, self.failing, self.asked = folder, {}, []

    def answer(self, path):
        name = path.rpartition("/")[2]
        self.asked.append(name)
        files = {file.name: file.read_bytes() for file in self.folder.iterdir()}
        ids = {name: hashlib.sha1(content).hexdigest() for name, content in files.items()}
        if f"/{MODEL}/" not in f"{path}/":
            return 404, {"X-Error-Code": "RepoNotFound"}, b""
        if "/tree/" in path:
            listing = [
                {"type": "file", "path": n, "size": len(files[n]), "oid": ids[n]} for n in ids
            ]
            return 200, {}, json.dumps(listing).encode()
        if path.startswith("/api/"):
            return 200, {}, json.dumps({"id": MODEL, "sha": COMMIT}).encode()
        if name in self.failing:
            status, code = self.failing[name]
            return status, {"X-Error-Code": code}, b""
        if name not in files:
            return 404, {"X-Error-Code": "EntryNotFound", "X-Repo-Commit": COMMIT}, b""
        return 200, {"X-Repo-Commit": COMMIT, "ETag": f'"{ids[name]}"'}, files[name]


@contextlib.contextmanager
def serving(root):
    """Points the Hub's client at a `Hub` of `root/model`, with an empty cache and no back-off."""
    with Hub(root / "model") as hub, pytest.MonkeyPatch.context() as patch:
        url = f"http://127.0.0.1:{hub.server_port}"
        settings = {
            "ENDPOINT": url,
            "HUGGINGFACE_CO_URL_TEMPLATE": url + "/{repo_id}/resolve/{revision}/{filename}",
            "HF_HUB_CACHE": str(root / "cache"),
            "HF_HUB_OFFLINE": False,
            "HF_HUB_DISABLE_IMPLICIT_TOKEN": True,
            "HF_HUB_DISABLE_TELEMETRY": True,
        }
        for name, value in settings.items():
            patch.setattr(constants, name, value)
        patch.setattr(time, "sleep", lambda _: None)
        threading.Thread(target=hub.serve_forever, args=(0.01,)).start()
        try:
            yield hub
        finally:
            hub.shutdown()
