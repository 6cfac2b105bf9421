# Asks a vision model about each picture:  rowmill run examples/images/job.yaml
input: pictures.csv
output: out/colours.csv
model: HuggingFaceTB/SmolVLM-256M-Instruct
image_column: image  # paths are relative to pictures.csv
prompt: What colour is the {{ shape }}? Answer with one word.
output_column: colour
sampling: {max_tokens: 8}
engine_options:
  # By default this model scales each image up and cuts it into as many as 17 tiles, which is slow on a CPU.
  mm_processor_kwargs: {do_image_splitting: false, size: {longest_edge: 512}}
