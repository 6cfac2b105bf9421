"""Loads a checkpoint, and refuses one that would answer with untrained weights."""

import threading
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

import numpy as np
import torch

# Named here so that transformers' lazy imports happen within `import_runner`.
from transformers import AutoConfig, AutoTokenizer, PreTrainedModel

from rowmill.engines.transformers.devices import empty_cache, pick_device, trim_heap
from rowmill.engines.transformers.options import Options
from rowmill.errors import BadJob, EngineDown
from rowmill.types import Model

_CONTEXT_FIELDS = ("max_position_embeddings", "n_positions", "max_seq_len", "seq_length", "max_sequence_length")
# A tokenizer with no limit reports 1e30.
_NO_LIMIT = 10**9


class Checkpoint:
    """A model's files. The configuration and the tokenizer load at once, the weights when `load` is called."""

    network: PreTrainedModel
    generation_config: Any
    """The model's own. The network's is replaced by each run."""

    untrained: list[str]
    """The weights that the job does not need and the files lack."""

    def __init__(self, model: Model, options: Options, subfolder: str = "", *, reads_text: bool = True) -> None:
        self.name = str(model.name)
        self.device = pick_device(options.device)
        self._source = {
            "revision": model.hub_revision,
            "subfolder": subfolder,
            "trust_remote_code": options.trust_remote_code,
        }
        self._weight_settings = options.model_dump(
            include={"dtype", "device_map", "attn_implementation"}, exclude_none=True
        )
        if options.dtype == "auto" and self.device.type == "cpu":
            self._weight_settings["dtype"] = "float32"  # Few CPUs are quick at half precision.
        self.config = self.read(AutoConfig)
        self.tokenizer: Any = self._read_tokenizer() if reads_text else None

    def read(self, auto_class: Any, **settings: Any) -> Any:
        return auto_class.from_pretrained(self.name, **self._source, **settings)

    def load(self, auto_class: Any, purpose: str, unused: tuple[str, ...] = ()) -> None:
        """`unused` are the prefixes of weights that the job does not need."""
        network = self._read_trained(auto_class, purpose, unused, **self._weight_settings)
        if "device_map" not in self._weight_settings:
            network.to(self.device)
        self.network, self.device = network.eval(), network.device
        self.generation_config = getattr(network, "generation_config", None)

    def unload(self) -> None:
        # Dropping the network is not enough: a traceback that a notebook keeps may still refer to it.
        with suppress(RuntimeError):
            self.network.to_empty(device="meta")
        del self.network
        trim_heap()
        with suppress(RuntimeError):  # The device may have failed.
            empty_cache(self.device)

    @contextmanager
    def interruptible(self, interrupted: threading.Event) -> Iterator[None]:
        """Within the block, a pass through the model raises EngineDown at its next layer once the event is set."""

        def check(*_: object) -> None:
            if interrupted.is_set():
                raise EngineDown("The engine has stopped.")

        with ExitStack() as hooks:
            for module in self.network.modules():
                if isinstance(module, torch.nn.ModuleList):
                    for layer in module:
                        hooks.enter_context(layer.register_forward_pre_hook(check))
            yield

    def context_length(self, max_model_len: int | None, usual: int | None = None) -> int:
        """The most tokens in a row: the job's limit, else `usual`, else all that the model has positions for."""
        positions = self._positions()
        if not max_model_len:
            return min(usual or positions or self.tokenizer.model_max_length, positions or _NO_LIMIT)
        if positions and max_model_len > positions:
            raise BadJob(
                f"engine_options.max_model_len is {max_model_len}, but {self.name} takes at most {positions} tokens."
            )
        return max_model_len

    def pad(self, rows: Sequence[Sequence[int]], token: int, left: bool = False) -> dict[str, torch.Tensor]:
        lengths = np.array([len(row) for row in rows])
        mask = np.arange(lengths.max()) < lengths[:, None]
        mask = mask[:, ::-1] if left else mask
        ids = np.full(mask.shape, token, dtype=np.int64)
        ids[mask] = np.concatenate(rows)
        arrays = {"input_ids": ids, "attention_mask": mask.astype(np.int64, order="C")}
        return {name: torch.from_numpy(array).to(self.device) for name, array in arrays.items()}

    def on_device(self, inputs: Mapping[str, torch.Tensor]) -> dict[str, torch.Tensor]:
        """Floats also take the network's type."""
        return {
            name: tensor.to(self.device, self.network.dtype if tensor.is_floating_point() else tensor.dtype)
            for name, tensor in inputs.items()
        }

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

    def _positions(self) -> int | None:
        config = self.config.get_text_config()
        sizes = [getattr(config, name, None) for name in _CONTEXT_FIELDS]
        positions = next((size for size in sizes if size and size > 0), None)
        if positions is None:
            return None
        rope = getattr(config, "rope_parameters", None) or {}
        if rope.get("rope_type") in ("linear", "dynamic", "yarn"):
            trained = rope.get("original_max_position_embeddings", positions)
            positions = max(positions, int(trained * (rope.get("factor") or 1)))
        # RoBERTa's family numbers its positions from after the padding token's id.
        table = getattr(getattr(self.network.base_model, "embeddings", None), "position_embeddings", None)
        pad_token = getattr(table, "padding_idx", None)
        return positions if pad_token is None else positions - pad_token - 1

    def _read_tokenizer(self) -> Any:
        try:
            return self.read(AutoTokenizer)
        except Exception as error:  # For a model that has none, transformers advises installing sentencepiece.
            if hasattr(self.config, "num_channels") and not hasattr(self.config, "vocab_size"):
                raise BadJob(
                    f"{self.name} takes images and no text. Use mode classify or embed, with image_column."
                ) from error
            raise

    def _read_trained(self, auto_class: Any, purpose: str, unused: tuple[str, ...], **settings: Any) -> Any:
        network, report = self.read(auto_class, output_loading_info=True, **settings)
        self.untrained = sorted(report["missing_keys"])
        if missing := [name for name in self.untrained if not name.startswith(unused)]:
            raise BadJob(
                f"{self.name} was not trained to {purpose}: it has no weights for {', '.join(missing[:3])}, "
                "so its answers would be random. Choose another model or another mode."
            )
        return network
