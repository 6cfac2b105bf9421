"""A job's `steps`. A model step becomes a job of its own, made of its fields and those that it inherits."""

from collections.abc import Iterator
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

from pydantic import ValidationError

from rowmill.errors import did_you_mean
from rowmill.job.problems import describe_problems
from rowmill.job.sampling import LEFT_OUT_BY_NULL, ONLY_WHEN_SAMPLING
from rowmill.job.table_steps import TABLE_STEPS, Collect, Explode, Split, TableStepFields

if TYPE_CHECKING:
    from rowmill.job.job import Job

ONLY_IN_A_STEP = ("prompt", "query", "messages", "input_column", "output_column")
INHERITED = (
    *("model", "mode", "system", "sampling", "output_schema", "chat", "continue_final_message"),
    *("choices", "cascade", "reasoning", "tools", "tool_choice", "token_details"),
    *("engine", "engine_options", "revision", "url", "api_key_env", "api_key_block", "headers", "batch"),
    *("image_column", "audio_column", "language", "image_access"),
    *("truncate", "tensors", "ignore_fields", "body_column"),
    *("concurrency", "request_timeout", "max_attempts", "outage_timeout", "requests_per_minute", "tokens_per_minute"),
    *("flush_every", "chunk_rows", "cluster", "input_price", "output_price", "payload_log"),
)
NOT_WITH_CHOICES = ("output_schema", "reasoning", "tools", "tool_choice")
OF_TEXT = ("prompt", "input_column", "truncate")
_MODEL_STEP_FIELDS = ("name", "when", "prompt", "query", "messages", "input_column", *INHERITED)
# What a step's own job takes from the whole one as it is.
_SHARED = ("input", "input_options", "input_schema", "storage_options", "scratch", "checks")
_OF_A_MODEL = ("revision", "chat", "input_price", "output_price")
_OF_A_SERVER = ("url", "api_key_env", "api_key_block", "headers")


class WrittenStep(NamedTuple):
    name: str | None
    """None for the one model step of a job without `steps`."""
    settings: "Job | TableStepFields"
    when: str | None = None


def steps_of(job: "Job") -> list[WrittenStep]:
    """Raises ValueError."""
    if not job.steps:
        return [WrittenStep(None, job)]
    steps: list[WrittenStep] = []
    for number, fields in enumerate(job.steps, 1):
        place = f"step {fields.get('name') or number}"
        try:
            steps.append(_step(job, fields, steps))
        except ValidationError as error:
            section = TABLE_STEPS[kinds[0]] if (kinds := _kinds(fields)) else type(job)
            raise ValueError("\n".join(f"{place}: {line}" for line in describe_problems(error, section))) from None
        except ValueError as error:
            raise ValueError(f"{place}: {error}") from None
    return steps


def model_jobs(job: "Job") -> Iterator["Job"]:
    return (step.settings for step in steps_of(job) if not isinstance(step.settings, TableStepFields))


def never_in_a_batch(mode: str, image_column: str | None) -> str | None:
    """What a job asks for, in words, if no provider takes that in a batch."""
    if mode in ("rerank", "transcribe"):
        return f"mode {mode}"
    return f"image_column in mode {mode}" if image_column and mode in ("classify", "embed") else None


def _kinds(fields: dict[str, Any]) -> list[str]:
    return [kind for kind in TABLE_STEPS if kind in fields]


def _step(job: "Job", fields: dict[str, Any], earlier: list[WrittenStep]) -> WrittenStep:
    kinds, taken = _kinds(fields), [str(step.name).lower() for step in earlier]
    if len(kinds) > 1:
        raise ValueError(f"it has both {kinds[0]} and {kinds[1]}. Make each a step of its own.")
    if str(fields.get("name")).lower() in taken:
        raise ValueError("an earlier step has that name. Give each its own.")
    if not kinds:
        return _model_step(job, fields)
    if "when" in fields:
        raise ValueError(f"when is for steps that ask a model. In {kinds[0]}, write: case when ... then ... end")
    settings = TABLE_STEPS[kinds[0]].model_validate(fields)
    usual = kinds[0]
    if isinstance(settings, Collect):
        _refuse_nothing_to_collect(settings.collect, earlier)
        usual = f"collect {settings.collect}"
    names = (usual, *(f"{usual} {number}" for number in range(2, len(earlier) + 2)))
    return WrittenStep(fields.get("name") or next(name for name in names if name.lower() not in taken), settings)


def _refuse_nothing_to_collect(name: str, earlier: list[WrittenStep]) -> None:
    still_parts: list[str] = []
    for _, settings, _ in earlier:
        if isinstance(settings, Split | Explode):
            still_parts.append(settings.name)
        elif isinstance(settings, Collect):
            del still_parts[still_parts.index(settings.collect) :]
    if name not in still_parts:
        hint = did_you_mean(name, still_parts) or (f" Name {' or '.join(still_parts)}." if still_parts else "")
        raise ValueError(f"collect: {name} is no earlier split or explode step that is still to be collected.{hint}")


def _model_step(job: "Job", fields: dict[str, Any]) -> WrittenStep:
    for field in fields:
        if field not in _MODEL_STEP_FIELDS:
            raise ValueError(_not_a_field(str(field), type(job)))
    own = dict(fields)
    name, when = own.pop("name", None), own.pop("when", None)
    if not (isinstance(name, str) and name):
        raise ValueError("it needs a name, which is also its column.")
    if isinstance(when, list | dict):
        raise ValueError("when takes one condition, as text. Join several with and.")
    inherited = _inherited(job, own)
    for field, value in own.items():
        if isinstance(value, dict) and field != "output_schema":
            merged = inherited.get(field, {}) | value
            kept = LEFT_OUT_BY_NULL if field == "sampling" and _where_it_runs(job, fields) == "server" else ()
            own[field] = {key: inner for key, inner in merged.items() if inner is not None or key in kept}
    shared = {field: job._given(field) for field in _SHARED}
    settings = type(job).model_validate(shared | inherited | own | {"output_column": name})
    return WrittenStep(name, settings, None if when in (None, "") else str(when))


def _not_a_field(field: str, job: type["Job"]) -> str:
    if field == "output_column":
        return "a step's column is its name. Remove output_column."
    if field in job.model_fields:
        hint = " In a step, use when or a filter." if field == "where" else ""
        return f"{field} is for the whole job. Move it to the top level.{hint}"
    known = [path for path in job.field_paths() if path.partition(".")[0] in _MODEL_STEP_FIELDS]
    nested = [path for path in known if path.endswith(f".{field}")]
    hint = did_you_mean(nested[0] if nested else field, [*known, *TABLE_STEPS, "name", "when"])
    return f"there is no field {field}.{hint or ' docs/steps.md lists the fields.'}"


def _inherited(job: "Job", own: dict[str, Any]) -> dict[str, Any]:
    """The top level's fields, but for those that belong to another model, server, engine or mode than the step's."""
    top = job.model_dump(include=set(INHERITED), exclude_defaults=True) | {"model": job._given("model")}
    top["sampling"] = job.sampling.as_given()
    place, top_place = _where_it_runs(job, own), _where_it_runs(job, {})
    names_another_engine = own.get("engine") not in (None, "auto", job.engine) and job.engine != "auto"
    left_out: list[str] = []
    if own.get("model", top["model"]) != top["model"]:
        left_out += _OF_A_MODEL
    has_own_url = own.get("url", job.url) != job.url
    # Anthropic's key, address and options are of no use to another provider, nor the other way round.
    engine = own.get("engine") or ("auto" if has_own_url else job.engine)
    changes_provider = (engine == "anthropic") != (job.engine == "anthropic")
    if has_own_url or place != "server" or (changes_provider and not own.get("url")):
        left_out += _OF_A_SERVER
    if place != top_place or names_another_engine or changes_provider:
        left_out += ["engine", "engine_options"]
    if place != "server":
        left_out.append("batch")
        top["sampling"] = {key: one for key, one in top["sampling"].items() if one is not None}
    if place != top_place and "function" in (place, top_place):
        left_out += ["model", "mode", "output_schema", "tensors", *_OF_A_MODEL]
    if isinstance(own.get("messages"), list) and any(map(_is_system, own["messages"])):
        left_out.append("system")
    if isinstance(own.get("sampling"), dict) and own["sampling"].get("temperature") == 0:
        top["sampling"] = {key: one for key, one in top.get("sampling", {}).items() if key not in ONLY_WHEN_SAMPLING}
    if "tools" in own:
        left_out.append("tool_choice")
    if isinstance(own.get("cascade"), dict):
        top["cascade"] = inherited_cascade(top.get("cascade", {}), own["cascade"])
    inherits_choices = top.get("choices") and not any(map(own.get, NOT_WITH_CHOICES))
    if own.get("choices", inherits_choices):
        left_out += NOT_WITH_CHOICES
        top["sampling"] = {key: one for key, one in top.get("sampling", {}).items() if key == "max_tokens"}
    else:
        left_out += ["choices", "cascade"]

    top = {field: value for field, value in top.items() if field not in left_out}
    engine, usual_mode = ("python", "predict") if place == "function" else ("auto", "generate")
    mode = own.get("mode") or top.get("mode") or usual_mode
    if mode in ("classify", "embed"):  # They take text or an image, and the step's own choice counts first.
        if own.get("prompt") or own.get("input_column"):
            top.pop("image_column", None)
        if own.get("image_column", top.get("image_column")):
            top.pop("truncate", None)
    if mode == "predict" or never_in_a_batch(mode, own.get("image_column", top.get("image_column"))):
        top.pop("batch", None)
    return {field: value for field, value in top.items() if job._has_effect(field, mode, engine)}


def inherited_cascade(top: dict[str, Any], own: dict[str, Any]) -> dict[str, Any]:
    """What a step's own cascade takes from the top level's, by the same rules as for the main model."""
    belongs_to = {
        "model": _OF_A_MODEL,
        "url": (*_OF_A_SERVER, "engine", "engine_options"),
        "engine": ("engine_options",),
    }
    changed = [field for field in belongs_to if field in own and own[field] != top.get(field)]
    return {field: value for field, value in top.items() if not any(field in belongs_to[one] for one in changed)}


def _where_it_runs(job: "Job", own: dict[str, Any]) -> Literal["function", "server", "here"]:
    """By the step's own fields, and else by the top level's."""
    if callable(own.get("model")):
        return "function"
    engine = own.get("engine") or ("auto" if "url" in own or "engine" in own else job.engine)
    if engine == "auto":
        return "server" if own.get("url", job.url) else "here"
    return "function" if engine == "python" else "here" if engine in ("vllm", "transformers") else "server"


def _is_system(turn: Any) -> bool:
    return isinstance(turn, dict) and turn.get("role") == "system"
