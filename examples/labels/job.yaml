# A language model picks a label for each review:  rowmill run examples/labels/job.yaml
input: ../reviews/reviews.csv
output: out/labels.csv
model: google/flan-t5-small
engine: transformers  # vLLM does not load T5
prompt: "Review: {{ text }}\n\nIs this review positive or negative?"
choices: [positive, negative]
output_column: sentiment
metrics:
  unsure: count(*) filter (sentiment_confidence < 0.8)
