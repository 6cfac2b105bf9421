# The job that `make demo` runs:  rowmill run examples/reviews/job.yaml
input: reviews.csv
output: out/replies.jsonl
model: HuggingFaceTB/SmolLM2-135M-Instruct
engine: transformers
prompt: 'A customer says about a {{ product }}: "{{ text }}" In one sentence, how does the customer feel about the {{ product }}?'
sampling: {max_tokens: 64}
checks:
  input:
    - {type: expect_column_values_to_be_unique, kwargs: {column: id}}
  output: [no_empty_answers]
