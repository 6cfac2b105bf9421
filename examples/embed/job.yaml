# A vector for each article:  rowmill run examples/embed/job.yaml
input: articles.jsonl
output: out/vectors.parquet
mode: embed
model: sentence-transformers/all-MiniLM-L6-v2
prompt: "{{ title }}. {{ body }}"
output_column: vector
truncate: true  # without it, an article of more than the model's 256 tokens fails its row
