# Scores how well each passage answers its question:  rowmill run examples/rerank/job.yaml
input: candidates.csv
output: out/scores.csv
mode: rerank
model: cross-encoder/ms-marco-MiniLM-L6-v2
query: "{{ question }}"
prompt: "{{ title }}. {{ passage }}"
output_column: score
