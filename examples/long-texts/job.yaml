# Sums up texts that are too long for one prompt, part by part:  rowmill run examples/long-texts/job.yaml
input: reports.jsonl
output: out/summaries.jsonl
model: HuggingFaceTB/SmolLM2-135M-Instruct
sampling: {max_tokens: 64}
steps:
  - {name: part, split: text, size: 80}  # Small, for these short reports. Leave room for the prompt and the answer.
  - name: note
    prompt: "{{ part }}\n\nState the main point of this passage in one sentence."
  - collect: part
  - name: summary
    prompt: "Notes on {{ title }}:\n{{ note | join('\n') }}\n\nSum up these notes in one sentence."
  - {name: parts, compute: len(part)}
select: [title, parts, note, summary]
