"""Knows a model's files: a hub model by its commit, a local one by its content."""

import hashlib
import json
import os
import re
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import Any

from rowmill._util.scratch import replacing
from rowmill.engines.model_files import hub_file
from rowmill.errors import BadJob, EngineDown

_TEMPLATE_FILES = ("chat_template.jinja", "chat_template.json", "tekken.json")
_NAMES_A_FILE = re.compile("template|tokenizer|lora|path|config|plugin|model$")
# A file changed again within its time stamp's resolution would look unchanged.
_SETTLED_SECONDS = 3


def look_up(name: str, revision: str | None) -> dict[str, Any]:
    """The hub's commit for a revision, and whether it has a chat template. Offline, the local cache answers."""
    from huggingface_hub import errors

    try:
        found = (hub_file(name, revision, file, newest=True) for file in ("config.json", "params.json"))
        config = next(filter(None, found), None)
        if config is None:
            raise BadJob(f"model: there is no config.json for {name} on the hub or in its cache. Check the name.")
        commit = config.parent.name  # The hub's cache names each snapshot's folder after its commit.
        return {"commit": commit, "chat_template": _has_chat_template(lambda file: hub_file(name, commit, file))}
    except errors.GatedRepoError as error:
        raise BadJob(f"model: {name} is gated. Ask for access on its page, and set HF_TOKEN.") from error
    except errors.RevisionNotFoundError as error:
        raise BadJob(f"revision: {name} has no branch, tag or commit {revision}. Check its page.") from error
    except (errors.RepositoryNotFoundError, errors.HFValidationError) as error:
        raise BadJob(
            f"model: {name} is neither a folder nor a model on the hub. Check the name; a private one needs HF_TOKEN."
        ) from error
    except OSError as error:
        cause = str(error.__cause__ or error).splitlines()[0]
        raise EngineDown(
            f"model: cannot look up {name} on the hub: {cause} Check the name and the network, or use a local folder."
        ) from error


def has_chat_template(folder: Path) -> bool:
    return _has_chat_template(lambda file: folder / file if (folder / file).exists() else None)


def _has_chat_template(find: Callable[[str], Path | None]) -> bool:
    config = find("tokenizer_config.json")
    return bool(config and json.loads(config.read_bytes()).get("chat_template")) or any(map(find, _TEMPLATE_FILES))


def by_content(value: Any, option: str = "") -> Any:
    """Engine options with each local file that they name, such as an adapter or a template, replaced by its digest."""
    if isinstance(value, dict):
        return {(name := key.replace("-", "_")): by_content(inner, name) for key, inner in value.items()}
    if isinstance(value, list):
        return [by_content(inner, option) for inner in value]
    if isinstance(value, str) and _NAMES_A_FILE.search(option):
        label, equals, path = value.rpartition("=")
        if path and os.path.exists(os.path.expanduser(path)):
            return f"{label}{equals}sha256:{digest(Path(path).expanduser())}"
    return value


def digest(path: Path) -> str:
    """Of a file, or of a folder's files and their names. Hidden ones are left out."""
    if path.is_file():
        return _file_digest(path)
    files = []
    for folder, folders, names in os.walk(path, followlinks=True):
        folders[:] = [name for name in folders if not name.startswith((".", "__pycache__"))]
        files += [Path(folder, name) for name in names if not name.startswith(".")]
    files = sorted(filter(Path.is_file, files))
    with ThreadPoolExecutor(8) as pool:
        named = zip((file.relative_to(path).as_posix() for file in files), pool.map(_file_digest, files), strict=True)
        return hashlib.sha256(json.dumps(list(named)).encode()).hexdigest()


def _file_digest(path: Path) -> str:
    """Weights take minutes to read, so their digests are remembered until the file system says that they changed."""
    status = path.stat()
    version = repr((str(path.resolve()), status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns))
    cache = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache").expanduser() / "rowmill" / "digests"
    memo = cache / hashlib.sha256(version.encode()).hexdigest()
    with suppress(OSError):
        return memo.read_text()
    with path.open("rb") as file:
        found = hashlib.file_digest(file, "sha256").hexdigest()
    if status.st_size > 1 << 20 and time.time() - status.st_ctime > _SETTLED_SECONDS:
        with suppress(OSError), replacing(memo) as temporary:
            temporary.write_text(found)
    return found
