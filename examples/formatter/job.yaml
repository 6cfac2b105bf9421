# Shapes each output record with a function:  rowmill run examples/formatter/job.yaml
# Then edit shapes.py and run it again: the model is not loaded.
input: questions.csv
output: out/conversations.jsonl
model: HuggingFaceTB/SmolLM2-135M-Instruct
input_column: question
sampling: {max_tokens: 24}
formatter: shapes:conversation
formatter_options: {source: smollm2}
payload_log: both
