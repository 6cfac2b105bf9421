"""A model's small files, from its folder or from the hub at the pinned commit."""

import json
from pathlib import Path
from typing import Any

from rowmill.exchange import Model


def model_file(model: Model, name: str) -> Path | None:
    """None when the model has no such file. Blocks, and raises OSError when the hub cannot be asked."""
    if Path(str(model.name)).is_dir():
        path = Path(str(model.name), name)
        return path if path.is_file() else None
    import huggingface_hub
    from huggingface_hub.errors import LocalEntryNotFoundError, RemoteEntryNotFoundError

    cached = huggingface_hub.try_to_load_from_cache(str(model.name), name, revision=model.hub_revision)
    if cached is not None:
        return Path(cached) if isinstance(cached, str) else None
    try:
        return Path(huggingface_hub.hf_hub_download(str(model.name), name, revision=model.hub_revision))
    except RemoteEntryNotFoundError:
        return None
    except LocalEntryNotFoundError:
        # Offline, the cache is the model. Otherwise, going on without the file could change the answers.
        if huggingface_hub.is_offline_mode():
            return None
        raise


def model_json(model: Model, name: str) -> Any:
    """The file's content, or an empty mapping."""
    path = model_file(model, name)
    return json.loads(path.read_bytes()) if path else {}
