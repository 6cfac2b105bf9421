"""Chooses the engine and pins down the model: all about either that can change an answer."""

from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from rowmill._util.secrets import server_names
from rowmill.engines import engine_class, weights
from rowmill.engines.vllm.server import find_vllm
from rowmill.errors import BadJob
from rowmill.job.settings import EngineSettings
from rowmill.store import Store
from rowmill.types import Model


def choose_engine(settings: EngineSettings) -> str:
    """For `auto`, the first of the likely engines that has the mode."""
    if settings.engine != "auto":
        return settings.engine
    if settings.server.urls:
        likely = ["openai", "kserve"]
    else:
        likely = ["vllm", "kserve"] if find_vllm() else ["transformers", "vllm", "kserve"]
    return next((name for name in likely if settings.requests.mode in engine_class(name).modes), likely[0])


def pin_model(settings: EngineSettings, store: Store, *, move: bool = False) -> Model:
    """`move` looks the hub's commit up again, instead of keeping the one that the store first saw."""
    name, mode, urls = choose_engine(settings), settings.requests.mode, settings.server.urls
    engine = engine_class(name)
    if mode not in engine.modes:
        raise BadJob(
            f"engine: {name} has no mode {mode}, only {', '.join(engine.modes)}. Change the engine or the mode."
        )
    if engine.loads_weights and urls:
        raise BadJob(f"url: the {name} engine loads the model itself. Remove url, or use engine openai for a server.")
    if not engine.loads_weights and not urls:
        raise BadJob(f"url: the {name} engine speaks to a server. Set url to its address.")
    options = {
        option: value
        for option, value in settings.options.items()
        if value is not None and option.replace("-", "_") not in engine.harmless_options
    }
    if engine.loads_weights:
        return _loaded_model(settings, name, weights.by_content(options), store, move)
    identity: dict[str, Any] = {
        "engine": name,
        "model": settings.model,
        "revision": settings.revision,
        "options": options,
    }
    if not settings.model and not engine.rows_name_the_model(settings):
        identity["servers"] = server_names(urls)
    chat = not any(map(_is_completions_url, urls)) if settings.chat is None else settings.chat
    metadata = engine.look_up(settings, store)
    return Model(name, settings.model, settings.revision, chat=chat, identity=identity, metadata=metadata)


def _is_completions_url(url: str) -> bool:
    path = urlsplit(url).path.rstrip("/")
    return path.endswith("/completions") and not path.endswith("/chat/completions")


def _loaded_model(settings: EngineSettings, engine: str, options: dict[str, Any], store: Store, move: bool) -> Model:
    name = str(settings.model)
    folder = Path(name).expanduser()
    if is_folder := folder.is_dir():
        name, revision, has_template = str(folder.absolute()), weights.digest(folder), weights.has_chat_template(folder)
        identity = {"folder": revision, "revision": settings.revision}
    else:
        pin = None if move else store.note("pins", [name, settings.revision])
        if pin is None:
            pin = {"model": name, "revision": settings.revision, **weights.look_up(name, settings.revision)}
            store.write_note("pins", [name, settings.revision], pin)
        revision, has_template = pin["commit"], pin["chat_template"]
        identity = {"model": name, "revision": revision}
    chat = (has_template or "chat_template" in options) if settings.chat is None else settings.chat
    return Model(engine, name, revision, is_folder, chat, {"engine": engine, **identity, "options": options})
