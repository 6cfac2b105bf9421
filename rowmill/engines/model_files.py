"""A model's small files, from its folder or from the hub at the pinned commit."""

import json
from pathlib import Path
from typing import Any

from rowmill._util.process import environment_defaults
from rowmill.types import Model


def model_file(model: Model, name: str) -> Path | None:
    """None when the model has no such file. Blocks, and raises OSError when the hub cannot be asked."""
    if Path(str(model.name)).is_dir():
        path = Path(str(model.name), name)
        return path if path.is_file() else None
    return hub_file(str(model.name), model.hub_revision, name)


def hub_file(repository: str, revision: str | None, name: str, *, newest: bool = False) -> Path | None:
    """The same for a hub model. With `newest`, the hub is asked where the revision points even if it is cached."""
    with environment_defaults({"HF_HUB_DISABLE_TELEMETRY": "1"}):
        from huggingface_hub import hf_hub_download, is_offline_mode, try_to_load_from_cache
        from huggingface_hub.errors import LocalEntryNotFoundError, RemoteEntryNotFoundError

    cached = None if newest else try_to_load_from_cache(repository, name, revision=revision)
    if cached is not None:
        return Path(cached) if isinstance(cached, str) else None
    try:
        return Path(hf_hub_download(repository, name, revision=revision))
    except RemoteEntryNotFoundError:
        return None
    except LocalEntryNotFoundError as error:
        # Offline, the cache is the model, and a mirror's 404 lacks the hub's own error code. In any other case, going
        # on without the file could change the answers.
        status = getattr(getattr(error.__cause__, "response", None), "status_code", None)
        if is_offline_mode() or status == 404:
            return None
        raise


def model_json(model: Model, name: str) -> Any:
    """The file's content, or an empty mapping."""
    path = model_file(model, name)
    return json.loads(path.read_bytes()) if path else {}
