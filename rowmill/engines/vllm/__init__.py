"""The `vllm` engine: `vllm serve` as a supervised child process."""
