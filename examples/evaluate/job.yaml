# Two prompts side by side, each by a majority vote of four samples:  rowmill run examples/evaluate/job.yaml
# The rows have GSM8K's form, so its test set can take their place:   --input gsm8k-test.jsonl
input: questions.jsonl
output: out/scored.parquet
model: HuggingFaceTB/SmolLM2-135M-Instruct
sampling: {temperature: 0.7, n: 4, max_tokens: 96, seed: 1}
steps:
  - name: truth
    compute: replace(split_part(answer, '#### ', 2), ',', '')::double

  - name: direct
    messages:
      - {role: system, content: Answer with the number alone.}
      - {role: user, content: "Tom has 3 apples and buys 4 more. How many apples does he have?"}
      - {role: assistant, content: "7"}
      - {role: user, content: "A box holds 6 eggs. How many eggs are in 5 boxes?"}
      - {role: assistant, content: "30"}
      - {role: user, content: "{{ question }}"}
    sampling: {max_tokens: 12}
  # The last number in each sample, and the commonest of those. A tie goes to the earliest.
  - name: direct_numbers
    compute: >-
      [regexp_extract_all(replace(text, ',', ''), '-?\d+(?:\.\d+)?')[-1]::double for text in direct]
  - {name: direct_right, compute: "coalesce(list_mode(direct_numbers) = truth, false)"}

  - name: worked
    messages:
      - {role: system, content: "Work it out in a sentence or two. End with: The answer is <number>."}
      - {role: user, content: "Tom has 3 apples and buys 4 more. How many apples does he have?"}
      - {role: assistant, content: He has 3 + 4 = 7 apples. The answer is 7.}
      - {role: user, content: "A box holds 6 eggs. How many eggs are in 5 boxes?"}
      - {role: assistant, content: There are 5 * 6 = 30 eggs. The answer is 30.}
      - {role: user, content: "{{ question }}"}
  - name: worked_numbers
    compute: >-
      [regexp_extract_all(replace(text, ',', ''), '-?\d+(?:\.\d+)?')[-1]::double for text in worked]
  - {name: worked_right, compute: "coalesce(list_mode(worked_numbers) = truth, false)"}
metrics:
  direct_accuracy: avg(direct_right::int)
  worked_accuracy: avg(worked_right::int)
checks:
  output:  # Nothing is published if the worked prompt gets under a tenth right.
    - {type: expect_column_mean_to_be_between, kwargs: {column: worked_right, min_value: 0.1}}
