"""The `engine_options` of the transformers engine. Where vLLM has the same option, it has vLLM's name."""

from typing import Any, Literal

from pydantic import BaseModel, ConfigDict, Field, ValidationError, field_validator

from rowmill.engines.transformers.modes import MODES
from rowmill.errors import BadJob, did_you_mean
from rowmill.job.settings import EngineSettings, RequestSettings

_DTYPES = {"half": "float16", "fp16": "float16", "bf16": "bfloat16", "float": "float32", "fp32": "float32"}


class Options(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True)

    dtype: Literal["auto", "float32", "float16", "bfloat16"] = "auto"
    device: str = Field("auto", pattern=r"^(auto|cpu|mps|cuda(:\d+)?)$")
    device_map: Literal["auto", "balanced", "balanced_low_0", "sequential"] | None = None
    batch_size: int | None = Field(None, ge=1)
    threads: int | None = Field(None, ge=1)
    max_model_len: int | None = Field(None, ge=1)
    trust_remote_code: bool = False
    attn_implementation: str | None = None
    default_chat_template_kwargs: dict[str, Any] = Field(default_factory=dict)
    mm_processor_kwargs: dict[str, Any] = Field(default_factory=dict)
    embedding_prompt: str | None = None

    @field_validator("dtype", mode="before")
    @classmethod
    def _usual_spellings(cls, value: Any) -> Any:
        return _DTYPES.get(value, value) if isinstance(value, str) else value

    @field_validator("batch_size", mode="before")
    @classmethod
    def _auto_is_unset(cls, value: Any) -> Any:
        return None if value == "auto" else value

    @classmethod
    def of(cls, settings: EngineSettings) -> "Options":
        """Raises BadJob for anything in the job that this engine cannot honour."""
        given = settings.given_options
        if unknown := given.keys() - cls.model_fields.keys():
            name = min(unknown)
            hint = did_you_mean(name, cls.model_fields) or f" It has {', '.join(cls.model_fields)}."
            raise BadJob(f"engine_options: the transformers engine has no option {name}.{hint}")
        try:
            options = cls(**given)
        except ValidationError as error:
            first = error.errors()[0]
            wanted = "Use auto, cpu, mps, cuda or cuda:N" if first["loc"][0] == "device" else first["msg"]
            raise BadJob(f"engine_options.{first['loc'][0]} cannot be {first['input']!r}. {wanted}.") from None
        options._refuse_contradictions(settings.requests)
        return options

    def _refuse_contradictions(self, requests: RequestSettings) -> None:
        if self.device_map and self.device != "auto":
            raise BadJob("engine_options: device and device_map both say where the model goes. Keep one.")
        if self.mm_processor_kwargs and not requests.has_images:
            raise BadJob("engine_options.mm_processor_kwargs has no effect without image_column. Remove it.")
        if self.default_chat_template_kwargs and not MODES[requests.mode].takes_messages:
            raise BadJob(
                f"engine_options.default_chat_template_kwargs has no effect in mode {requests.mode}. Remove it."
            )
        if self.embedding_prompt is not None and requests.mode != "embed":
            raise BadJob(f"engine_options.embedding_prompt has no effect in mode {requests.mode}. Remove it.")
        if requests.has_audio or (requests.has_images and requests.mode != "generate"):
            for name in ("max_model_len", "embedding_prompt"):
                if getattr(self, name) is not None:
                    raise BadJob(f"engine_options.{name} is for text, and this job sends none. Remove it.")
        if requests.tools:
            raise BadJob("tools: the transformers engine cannot read a model's calls. Use engine vllm, or a server.")
        sampling = requests.sampling
        if requests.output_schema is not None and (sampling.min_tokens or sampling.ignore_eos):
            name = "min_tokens" if sampling.min_tokens else "ignore_eos"
            raise BadJob(f"sampling.{name} would go on past the end of the JSON that output_schema asks for. Keep one.")
