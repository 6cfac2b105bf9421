# Answers an OpenAI Batch file. It needs vLLM: the extra vllm, or ROWMILL_VLLM set to a vllm command.
#   rowmill run examples/openai-batch/job.yaml
input: batch.jsonl
output: out/results.jsonl
mode: raw
engine: vllm
model: HuggingFaceTB/SmolLM2-135M-Instruct
