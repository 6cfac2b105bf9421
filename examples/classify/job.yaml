# Labels reviews with a sentiment classifier:  rowmill run examples/classify/job.yaml
input: reviews.csv
output: out/sentiment.csv
mode: classify
model: distilbert/distilbert-base-uncased-finetuned-sst-2-english
engine: transformers  # vLLM does not load DistilBERT classifiers
input_column: text
output_column: sentiment
checks:
  output:
    - type: expect_column_values_to_be_in_set
      kwargs: {column: sentiment, value_set: [POSITIVE, NEGATIVE]}
