# Writes questions, answers and judges them, and embeds the good ones:  rowmill run examples/synthetic/job.yaml
# The first three steps share one start of the engine, and the last has the other.
input: topics.csv
output: out/pairs.parquet
model: HuggingFaceTB/SmolLM2-135M-Instruct
steps:
  - name: question
    prompt: Write one short quiz question about {{ topic }}.
    sampling: {temperature: 0.7, max_tokens: 32, seed: 1}
  - name: answer
    prompt: "{{ question }}\n\nAnswer in one sentence."
    sampling: {max_tokens: 48}
  - name: judge
    prompt: "Question: {{ question }}\nAnswer: {{ answer }}\n\nRate the answer from 1 (useless) to 5 (excellent), as JSON."
    output_schema:
      type: object
      properties: {score: {enum: [1, 2, 3, 4, 5]}}
      required: [score]
      additionalProperties: false
    sampling: {temperature: 1, seed: 1}
  - filter: judge.score >= 3
  - name: vector
    mode: embed
    model: sentence-transformers/all-MiniLM-L6-v2
    input_column: question
select: [topic, question, answer, judge, vector]
metrics: {pairs: count(vector), mean_score: avg(judge.score)}
