# A row for each name that a transformers pipeline finds:  rowmill run examples/entities/job.yaml
input: news.csv
output: out/entities.jsonl
steps:
  - name: entities
    mode: predict
    engine: python
    model: ner:find
    input_column: text
    engine_options: {batch_size: 32}
  - {name: entity, explode: entities}
select: [id, entity]
metrics: {places: "count(*) filter (entity.kind = 'LOC')"}
