input: in.csv
output: greedy.jsonl
store: store
url: http://127.0.0.1:1/v1
model: m
prompt: "Say: {{ text }}"
sampling: {max_tokens: 6}
