# Splits Markdown and PDF files and embeds each part. It needs the extras transformers and documents.
#   rowmill run examples/documents/job.yaml
input: notes/
input_options: {format: documents}
output: out/parts.parquet
model: sentence-transformers/all-MiniLM-L6-v2
engine: transformers
steps:
  - {name: part, split: text, size: 64}  # Small, for these short notes. This model takes up to 254.
  - {name: vector, mode: embed, input_column: part}
select: [path, part_index, part, vector]
