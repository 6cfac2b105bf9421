# The job of the `nightly` deployment. It is read anew for each run, so an edit needs no new deployment.
input: ../examples/reviews/reviews.csv
output: ../examples/reviews/out/{date}/replies.jsonl
model: HuggingFaceTB/SmolLM2-135M-Instruct
prompt: 'A customer says about a {{ product }}: "{{ text }}" In one sentence, how does the customer feel about the {{ product }}?'
sampling: {max_tokens: 64}
checks:
  input:
    - {type: expect_column_values_to_be_unique, kwargs: {column: id}}
  output: [no_empty_answers]
