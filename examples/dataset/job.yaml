# Scores a classifier on one split of a Hugging Face dataset. It needs the extras transformers and datasets.
#   python examples/dataset/make_table.py && rowmill run examples/dataset/job.yaml
# For one on the Hub:  --input hf://datasets/stanfordnlp/sst2 --split validation --input-column sentence
input: out/reviews
input_options: {split: test}
output: out/labelled.parquet
mode: classify
model: distilbert/distilbert-base-uncased-finetuned-sst-2-english
engine: transformers
input_column: text
metrics: {accuracy: "avg(((output = 'POSITIVE') = (label = 1))::int)"}
