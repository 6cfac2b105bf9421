# The job of the `nightly` deployment. It is read anew for each run, so an edit needs no new deployment.
input: ../examples/reviews/reviews.csv
output: ../examples/reviews/out/{date}/replies.jsonl
model: HuggingFaceTB/SmolLM2-135M-Instruct
system: You answer customers for a shop, in one short and polite sentence.
prompt: "A customer wrote about our {{ product }}: {{ text }}"
sampling: {max_tokens: 48}
checks:
  input:
    - {type: expect_column_values_to_be_unique, kwargs: {column: id}}
  output: [no_empty_answers]
