# Turns recordings into text. It needs the extras transformers and audio.
#   rowmill run examples/transcribe/job.yaml
input: recordings/  # a row for each file; espeak-ng spoke these
output: out/transcripts.csv
mode: transcribe
model: openai/whisper-tiny
audio_column: path
language: en
output_column: transcript
