"""Chooses the engine and pins down the model: all about either that can change an answer."""

from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from rowmill._util.secrets import server_names
from rowmill.engines import engine_class, weights
from rowmill.engines.vllm.server import find_vllm
from rowmill.errors import BadJob
from rowmill.job import Job
from rowmill.store import Store
from rowmill.types import Model


def choose_engine(job: Job) -> str:
    if job.engine != "auto":
        return job.engine
    if job.mode == "predict":
        return "kserve"
    if job.url:
        return "openai"
    return "vllm" if job.mode == "raw" or find_vllm() else "transformers"


def pin_model(job: Job, store: Store, *, move: bool = False) -> Model:
    """`move` looks the hub's commit up again, instead of keeping the one that the store first saw."""
    name = choose_engine(job)
    engine = engine_class(name)
    if job.mode not in engine.modes:
        raise BadJob(
            f"engine: {name} has no mode {job.mode}, only {', '.join(engine.modes)}. Change the engine or the mode."
        )
    if engine.loads_weights and job.url:
        raise BadJob(f"url: the {name} engine loads the model itself. Remove url, or use engine openai for a server.")
    if not engine.loads_weights and not job.url:
        raise BadJob(f"url: the {name} engine speaks to a server. Set url to its address.")
    options = {option: value for option, value in job.engine_options.items() if value is not None}
    options = {key: value for key, value in options.items() if key.replace("-", "_") not in engine.harmless_options}
    if engine.loads_weights:
        return _loaded_model(job, name, weights.by_content(options), store, move)
    identity: dict[str, Any] = {"engine": name, "model": job.model, "revision": job.revision, "options": options}
    if not job.model and job.mode != "raw":  # A raw body may name its model, so that mode decides row by row.
        identity["servers"] = server_names(job.urls)
    paths = [urlsplit(url).path.rstrip("/") for url in job.urls]
    completions = any(path.endswith("/completions") and not path.endswith("/chat/completions") for path in paths)
    chat = not completions if job.chat is None else job.chat
    return Model(name, job.model, job.revision, chat=chat, identity=identity, metadata=engine.look_up(job, store))


def _loaded_model(job: Job, engine: str, options: dict[str, Any], store: Store, move: bool) -> Model:
    name = str(job.model)
    folder = Path(name).expanduser()
    if is_folder := folder.is_dir():
        name, revision, has_template = str(folder.absolute()), weights.digest(folder), weights.has_chat_template(folder)
        identity = {"folder": revision, "revision": job.revision}
    else:
        pin = None if move else store.note("pins", [name, job.revision])
        if pin is None:
            pin = {"model": name, "revision": job.revision, **weights.look_up(name, job.revision)}
            store.write_note("pins", [name, job.revision], pin)
        revision, has_template = pin["commit"], pin["chat_template"]
        identity = {"model": name, "revision": revision}
    chat = (has_template or "chat_template" in options) if job.chat is None else job.chat
    return Model(engine, name, revision, is_folder, chat, {"engine": engine, **identity, "options": options})
