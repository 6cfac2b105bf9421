# From a query to a table. It needs the extras transformers and sql.
#   python examples/sql/make_table.py && rowmill run examples/sql/job.yaml
# For PostgreSQL, set input and output to postgresql://host/shop, and add:
#   storage_options: {postgresql: {user: rowmill, password: "env:SHOP_PASSWORD"}}
input: out/shop.db
input_options:
  query: select id, text from reviews where text is not null order by id
output: out/shop.db
output_options: {table: labelled}
mode: classify
model: distilbert/distilbert-base-uncased-finetuned-sst-2-english
engine: transformers
input_column: text
