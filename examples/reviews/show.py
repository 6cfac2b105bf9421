"""Prints the example's published answers."""

import json
from pathlib import Path

for line in (Path(__file__).parent / "out" / "replies.jsonl").read_text().splitlines():
    row = json.loads(line)
    print(f"\n{row['text']}\n  -> {row['output']}")
