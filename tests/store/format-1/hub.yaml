input: in.csv
output: hub.jsonl
store: store
model: HuggingFaceTB/SmolLM2-135M-Instruct
engine: transformers
engine_options: {dtype: float32}
input_column: text
sampling: {max_tokens: 6}
