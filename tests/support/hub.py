"""A stand-in for the Hugging Face Hub's file downloads, which the real client library is pointed at."""

import hashlib
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs

import pytest
from huggingface_hub import constants


class FakeHub:
    def __init__(self, cache):
        self.cache = cache
        self._commits = {}
        self._tokens = {}

    def push(self, name, files, token=None):
        """Returns the commit, which `main` then names. With a token, the repository is private."""
        commit = hashlib.sha1(f"{len(self._commits)}".encode()).hexdigest()
        self._commits[name, commit] = self._commits[name, "main"] = commit, files
        self._tokens[name] = token
        return commit

    def reply(self, path, authorization):
        name, _, rest = path.lstrip("/").partition("/resolve/")
        revision, _, file = rest.partition("/")
        if name not in self._tokens or (self._tokens[name] and authorization != f"Bearer {self._tokens[name]}"):
            return 401, {"X-Error-Code": "RepoNotFound"}, b""
        if (name, revision) not in self._commits:
            return 404, {"X-Error-Code": "RevisionNotFound"}, b""
        commit, files = self._commits[name, revision]
        if file not in files:
            return 404, {"X-Error-Code": "EntryNotFound", "X-Repo-Commit": commit}, b""
        content = files[file].encode()
        return 200, {"X-Repo-Commit": commit, "ETag": hashlib.sha1(content).hexdigest()}, content


@contextmanager
def fake_hub(cache):
    hub = FakeHub(cache)

    with serving_as_the_hub(lambda path, headers, form: hub.reply(path, headers.get("Authorization")), cache):
        yield hub


@contextmanager
def serving_as_the_hub(reply, cache):
    """Yields its URL. `reply` takes a request's path, headers and form, and gives a status, headers and content."""

    class Handler(BaseHTTPRequestHandler):
        def do_HEAD(self):
            form = parse_qs(self.rfile.read(int(self.headers.get("Content-Length", 0))).decode())
            status, headers, content = reply(self.path, self.headers, form)
            self.send_response(status)
            for name, value in (headers | {"Content-Length": len(content)}).items():
                self.send_header(name, value)
            self.end_headers()
            return content

        def do_GET(self):
            self.wfile.write(self.do_HEAD())

        do_POST = do_GET

        def log_message(self, *args):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server, pytest.MonkeyPatch.context() as patch:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        url = f"http://127.0.0.1:{server.server_port}"
        patch.setattr(constants, "ENDPOINT", url)
        patch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", url + "/{repo_id}/resolve/{revision}/{filename}")
        patch.setattr(constants, "HF_HUB_CACHE", str(cache))
        patch.setattr(constants, "HF_HUB_OFFLINE", False)
        try:
            yield url
        finally:
            server.shutdown()
