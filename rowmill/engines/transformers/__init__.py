"""The `transformers` engine: the model runs in this process. Only entering it imports torch."""

from rowmill.engines.transformers.engine import TransformersEngine

__all__ = ["TransformersEngine"]
