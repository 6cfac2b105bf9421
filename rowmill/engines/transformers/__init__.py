"""The `transformers` engine: the model runs in this process. Only entering it imports torch."""
