# A label and a vector for each picture:  rowmill run examples/image-labels/job.yaml
input: pictures/  # a row for each file
output: out/pictures.parquet
engine: transformers  # vLLM loads neither of these models
image_column: path
steps:
  - {name: label, mode: classify, model: google/vit-base-patch16-224}
  - {name: vector, mode: embed, model: facebook/dinov2-small}
select: [path, label, vector]
