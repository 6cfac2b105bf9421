"""A label or a vector for each image. Images are decoded and scaled in one thread, while the model runs in another."""

from abc import abstractmethod
from collections import defaultdict
from collections.abc import Sequence
from typing import Any, cast

import torch
import transformers

from rowmill.engines.labels import Labels
from rowmill.engines.transformers.checkpoint import Checkpoint
from rowmill.engines.transformers.encoders import embeddings, tokens_in_one_pass
from rowmill.engines.transformers.options import Options
from rowmill.engines.transformers.prompts import refuse_unknown_options
from rowmill.engines.transformers.runner import OnReply, Row, Runner
from rowmill.engines.transformers.sizing import BatchLimits
from rowmill.errors import BadJob, RowError
from rowmill.job.settings import ImageSettings, RequestSettings
from rowmill.media.images import load_image
from rowmill.types import ChatPrompt, Classification, Embedding, Model, Reply, Request

# Eight batches wait as pixels, at about 0.6 MB an image.
_MAX_ROWS = {"cpu": 8, "mps": 32, "cuda": 128}
_USUAL_PATCH = 16
# A processor scales the shorter side to its size before it crops, which would make a thin strip fill the memory.
_MOST_ELONGATED = 200

Inputs = dict[str, torch.Tensor]


class ImageEncoder(Runner):
    """An image's tokens are its patches."""

    def __init__(
        self, checkpoint: Checkpoint, requests: RequestSettings, options: Options, images: ImageSettings
    ) -> None:
        super().__init__(checkpoint, requests, options, images)
        self._images = images
        self._processor = checkpoint.read(transformers.AutoImageProcessor, **options.mm_processor_kwargs)
        refuse_unknown_options(checkpoint.name, self._processor, options.mm_processor_kwargs)
        patch = getattr(getattr(checkpoint.config, "vision_config", checkpoint.config), "patch_size", None)
        self._patch = patch if isinstance(patch, int) else _USUAL_PATCH

    def tokens_that_fit(self) -> int:
        return tokens_in_one_pass(self.checkpoint)

    def limits(self) -> BatchLimits:
        return BatchLimits(_MAX_ROWS.get(self.checkpoint.device.type, 8), self.tokens_that_fit())

    def prepare(self, requests: list[Request]) -> Sequence[list[Row] | RowError]:
        return [self._rows(request) for request in requests]

    def run(self, rows: list[Row], on_reply: OnReply) -> Sequence[Reply | RowError]:
        # Padding would change an answer, so images that a processor leaves in different sizes go apart.
        by_shape: dict[tuple[int, ...], list[Row]] = defaultdict(list)
        for row in rows:
            by_shape[row.prompt["pixel_values"].shape].append(row)
        results: dict[Row, Reply | RowError] = {}
        for alike in by_shape.values():
            stacked = {name: torch.cat([row.prompt[name] for row in alike]) for name in alike[0].prompt}
            for row, output in zip(alike, self._outputs(self.checkpoint.on_device(stacked)), strict=True):
                results[row] = output if isinstance(output, RowError) else Reply(output, prompt_tokens=row.length)
        return [results[row] for row in rows]

    @abstractmethod
    def _outputs(self, inputs: Inputs) -> Sequence[Classification | Embedding | RowError]: ...

    def _rows(self, request: Request) -> list[Row] | RowError:
        [part] = cast(ChatPrompt, request.prompt()).messages[0]["content"]
        try:
            image = load_image(part, request.attachments, self._images)
        except RowError as error:
            return error
        if max(image.size) > _MOST_ELONGATED * min(image.size):
            return RowError("broken image", f"at {image.width} by {image.height} pixels it is too thin. Crop it.")
        inputs = dict(self._processor(images=image, return_tensors="pt"))
        return [Row(max(1, inputs["pixel_values"].numel() // (3 * self._patch**2)), inputs)]


class ImageClassifier(ImageEncoder):
    def __init__(
        self, checkpoint: Checkpoint, requests: RequestSettings, options: Options, images: ImageSettings
    ) -> None:
        super().__init__(checkpoint, requests, options, images)
        self._labels = Labels(checkpoint.config.to_dict())

    @classmethod
    def load(cls, model: Model, options: Options, requests: RequestSettings) -> Checkpoint:
        checkpoint = Checkpoint(model, options, reads_text=False)
        checkpoint.load(transformers.AutoModelForImageClassification, "classify images")
        return checkpoint

    def _outputs(self, inputs: Inputs) -> Sequence[Classification | RowError]:
        return self._labels.classify(self.checkpoint.network(**inputs).logits.float().contiguous().cpu().numpy())


class ImageEmbedder(ImageEncoder):
    @classmethod
    def load(cls, model: Model, options: Options, requests: RequestSettings) -> Checkpoint:
        checkpoint = Checkpoint(model, options, reads_text=False)
        # A classifier's files lack the pooling layer that its bare network has.
        checkpoint.load(transformers.AutoModel, "embed images", unused=("pooler.",))
        network = checkpoint.network
        if not (_has_two_encoders(network) or network.main_input_name == "pixel_values"):
            raise BadJob(
                f"{checkpoint.name} is a {type(network).__name__}, which does not make a vector of an image alone. "
                "Choose a model such as DINOv2, ViT, CLIP or SigLIP."
            )
        if getattr(network.config, "mask_ratio", 0):
            network.config.mask_ratio = 0  # A masked autoencoder would drop most patches, at random.
        return checkpoint

    def _outputs(self, inputs: Inputs) -> Sequence[Embedding | RowError]:
        network = self.checkpoint.network
        if _has_two_encoders(network):
            vectors = network.get_image_features(**inputs).pooler_output
            return embeddings(torch.nn.functional.normalize(vectors.float()))
        outputs = network(**inputs)
        if getattr(outputs, "pooler_output", None) is not None and not self.checkpoint.untrained:
            return embeddings(outputs.pooler_output.flatten(1))
        states = outputs.last_hidden_state.float()
        if states.ndim == 4:  # Channels, height and width.
            return embeddings(states.mean(dim=(2, 3)))
        has_class_token = hasattr(getattr(network, "embeddings", None), "cls_token")
        return embeddings(states[:, 0] if has_class_token else states.mean(dim=1))


def _has_two_encoders(network: Any) -> bool:
    """One for images and one for text, as CLIP has."""
    return hasattr(network, "get_image_features") and hasattr(network, "get_text_features")
