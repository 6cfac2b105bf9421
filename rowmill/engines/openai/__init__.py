"""The `openai` engine, and the codecs that it shares with `vllm`."""
