"""Loads a checkpoint quietly, and refuses one that would answer with untrained weights."""

import logging
import threading
import warnings
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
import transformers

from rowmill.engines.transformers.devices import pick_device
from rowmill.engines.transformers.options import Options
from rowmill.errors import BadJob, EngineDown
from rowmill.types import Model

log = logging.getLogger(__name__)

_CONTEXT_FIELDS = ("max_position_embeddings", "n_positions", "max_seq_len", "seq_length", "max_sequence_length")
# A tokenizer with no limit reports 1e30.
_NO_LIMIT = 10**9


class Checkpoint:
    """A model's files. The configuration and the tokenizer load at once, the weights when `load` is called."""

    network: Any

    def __init__(self, model: Model, options: Options, stopping: threading.Event, subfolder: str = "") -> None:
        _quieten()
        self.name = str(model.name)
        self.options = options
        self.device = pick_device(options.device)
        self._stopping = stopping
        self._source = {
            "revision": model.hub_revision,
            "subfolder": subfolder,
            "trust_remote_code": options.trust_remote_code,
        }
        if options.threads:
            torch.set_num_threads(options.threads)
        self.config = self.read(transformers.AutoConfig)
        self.tokenizer = self.read(transformers.AutoTokenizer)

    def read(self, auto_class: Any, **settings: Any) -> Any:
        return auto_class.from_pretrained(self.name, **self._source, **settings)

    def load(self, auto_class: Any, purpose: str, unused: tuple[str, ...] = ()) -> None:
        """`unused` are the prefixes of weights that the job does not need."""
        options = self.options
        # Few CPUs are quick at half precision.
        dtype = "float32" if options.dtype == "auto" and self.device.type == "cpu" else options.dtype
        settings = options.model_dump(include={"device_map", "attn_implementation"}, exclude_none=True)
        network, report = self.read(auto_class, dtype=dtype, output_loading_info=True, **settings)
        if missing := sorted(name for name in report["missing_keys"] if not name.startswith(unused)):
            raise BadJob(
                f"{self.name} was not trained to {purpose}: it has no weights for {', '.join(missing[:3])}, "
                "so its answers would be random. Choose another model or another mode."
            )
        self.network = (network if options.device_map else network.to(self.device)).eval()
        self.device = self.network.device
        for module in self.network.modules():
            if isinstance(module, torch.nn.ModuleList):
                for layer in module:
                    layer.register_forward_pre_hook(self._stop_between_layers)

    def context_length(self, usual: int | None = None) -> int:
        """The most tokens in a row: the job's limit, else `usual`, else all that the model has positions for."""
        config = self.config.get_text_config()
        positions = next((n for name in _CONTEXT_FIELDS if (n := getattr(config, name, None)) and n > 0), None)
        rope = getattr(config, "rope_parameters", None) or {}
        if positions and rope.get("rope_type") in ("linear", "dynamic", "yarn"):
            trained = rope.get("original_max_position_embeddings", positions)
            positions = max(positions, int(trained * (rope.get("factor") or 1)))
        # RoBERTa's family numbers its positions from after the padding token's id.
        table = getattr(getattr(self.network.base_model, "embeddings", None), "position_embeddings", None)
        if positions and getattr(table, "padding_idx", None) is not None:
            positions -= table.padding_idx + 1  # type: ignore[union-attr]
        wanted = self.options.max_model_len
        if wanted and positions and wanted > positions:
            raise BadJob(f"engine_options.max_model_len is {wanted}, but {self.name} takes at most {positions} tokens.")
        default = usual or positions or self.tokenizer.model_max_length
        return wanted or min(default, positions or _NO_LIMIT)

    def pad(self, rows: Sequence[Sequence[int]], token: int, left: bool = False) -> dict[str, torch.Tensor]:
        lengths = np.array([len(row) for row in rows])
        mask = np.arange(lengths.max()) < lengths[:, None]
        mask = mask[:, ::-1] if left else mask
        ids = np.full(mask.shape, token, dtype=np.int64)
        ids[mask] = np.concatenate(rows)
        arrays = {"input_ids": ids, "attention_mask": mask.astype(np.int64, order="C")}
        return {name: torch.from_numpy(array).to(self.device) for name, array in arrays.items()}

    def activation_bytes(self) -> int:
        """Roughly what one token takes while it passes through a layer."""
        config = self.config.get_text_config()
        inner = getattr(config, "intermediate_size", None)
        inner = inner if isinstance(inner, int) else 4 * self._width()
        return (8 * self._width() + 4 * inner) * self.network.dtype.itemsize

    def cache_bytes(self) -> int:
        """Roughly what one token's keys and values take."""
        config = self.config.get_text_config()
        heads = getattr(config, "num_attention_heads", None) or 1
        kv_heads = getattr(config, "num_key_value_heads", None) or heads
        head_size = getattr(config, "head_dim", None) or self._width() // heads
        return 2 * getattr(config, "num_hidden_layers", 32) * kv_heads * head_size * self.network.dtype.itemsize

    def _width(self) -> int:
        return getattr(self.config.get_text_config(), "hidden_size", None) or 4096

    def _stop_between_layers(self, *_: object) -> None:
        if self._stopping.is_set():
            raise EngineDown("The engine has stopped.")


class _ToDebugLog(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        log.debug("%s: %s", record.name, record.getMessage())


def _quieten() -> None:
    transformers.logging.disable_progress_bar()  # The hub's too.
    warnings.filterwarnings("ignore", module=r"(transformers|torch|huggingface_hub)(\.|$)")
    for name in ("transformers", "huggingface_hub"):
        library = logging.getLogger(name)
        library.handlers = [_ToDebugLog()]
        library.propagate = False
