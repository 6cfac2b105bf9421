input: in.csv
output: sampled.jsonl
store: store
url: http://127.0.0.1:1/v1
model: m
input_column: text
sampling: {temperature: 1, n: 2}
