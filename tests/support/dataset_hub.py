"""A stand-in for the routes of the Hugging Face Hub by which the real datasets package streams a dataset."""

import hashlib
import json
import re
from contextlib import contextmanager
from urllib.parse import unquote, urlsplit

import datasets
import pytest
from huggingface_hub import HfFileSystem

from support.hub import serving_as_the_hub

NAME = "shop/reviews"
_API = re.compile(rf"/api/datasets/{NAME}(?:/(?P<verb>revision|tree|paths-info)/(?P<revision>[^/]+)/?(?P<path>.*))?")
_FILE = re.compile(rf"/datasets/{NAME}/(?P<verb>resolve)/(?P<revision>[^/]+)/(?P<path>.+)")


class DatasetHub:
    def __init__(self):
        self.token = None
        self.revisions_read = set()
        self._commits = {}

    def push(self, files):
        """Returns the commit, which `main` then names."""
        commit = hashlib.sha1(repr(files).encode()).hexdigest()
        self._commits[commit] = self._commits["main"] = commit, files
        return commit

    def reply(self, url, headers, form):
        found = _API.fullmatch(urlsplit(url).path) or _FILE.fullmatch(urlsplit(url).path)
        if not found or (self.token and headers.get("Authorization") != f"Bearer {self.token}"):
            return 401, {"X-Error-Code": "RepoNotFound"}, b""
        if (found["revision"] or "main") not in self._commits:
            return 404, {"X-Error-Code": "RevisionNotFound"}, b""
        commit, files = self._commits[found["revision"] or "main"]
        path = unquote(found["path"] or "")
        entries = {name.rpartition("/")[0]: {"type": "directory"} for name in files if "/" in name}
        entries |= {name: {"type": "file", "size": len(content)} for name, content in files.items()}
        entries = {name: entry | {"path": name, "oid": commit} for name, entry in entries.items()}
        if found["verb"] in (None, "revision"):
            return 200, {}, json.dumps({"id": NAME, "sha": commit}).encode()
        if found["verb"] == "paths-info":
            return 200, {}, json.dumps([entries[name] for name in form["paths"] if name in entries]).encode()
        if path and path not in entries:
            return 404, {"X-Error-Code": "EntryNotFound", "X-Repo-Commit": commit}, b""
        if found["verb"] == "tree":
            is_deep = "recursive=true" in url.lower()
            inside = [name for name in entries if name.startswith(f"{path}/".lstrip("/"))]
            listed = [entries[name] for name in inside if is_deep or name.rpartition("/")[0] == path]
            return 200, {}, json.dumps(listed).encode()
        self.revisions_read.add(found["revision"])
        first, _, last = headers.get("Range", "bytes=0-").removeprefix("bytes=").partition("-")
        content = files[path][int(first) : int(last) + 1 if last else None]
        details = {"X-Repo-Commit": commit, "ETag": hashlib.sha1(files[path]).hexdigest()}
        return 206 if "Range" in headers else 200, details, content


@contextmanager
def dataset_hub(cache):
    hub = DatasetHub()
    with serving_as_the_hub(hub.reply, cache) as url, pytest.MonkeyPatch.context() as patch:
        patch.setattr(datasets.config, "HF_ENDPOINT", url)
        patch.setattr(datasets.config, "HF_DATASETS_CACHE", cache)
        patch.setattr(datasets.config, "HF_HUB_OFFLINE", False)
        # These would call other hosts.
        patch.setattr(datasets.config, "HF_UPDATE_DOWNLOAD_COUNTS", False)
        patch.setattr(datasets.config, "USE_PARQUET_EXPORT", False)
        HfFileSystem.clear_instance_cache()
        try:
            yield hub
        finally:
            HfFileSystem.clear_instance_cache()
