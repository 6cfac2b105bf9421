# From one Delta table to another. It needs the extras transformers and delta.
#   python examples/delta/make_table.py && rowmill run examples/delta/job.yaml
# Run both again, and only the new review is asked.
input: out/reviews
output: out/labelled
output_options: {format: delta}
mode: classify
model: distilbert/distilbert-base-uncased-finetuned-sst-2-english
engine: transformers
input_column: text
