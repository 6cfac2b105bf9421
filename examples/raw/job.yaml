# Posts ready-made request bodies. It needs vLLM: the extra vllm, or ROWMILL_VLLM set to a vllm command.
#   rowmill run examples/raw/job.yaml
# For a server of your own, add:  --engine openai --url http://127.0.0.1:8000/v1
input: trace.jsonl
output: out/replies.jsonl
mode: raw
body_column: body
engine: vllm
model: HuggingFaceTB/SmolLM2-135M-Instruct
