"""Makes the Delta table that job.yaml reads. Each later call adds a review and deletes the oldest."""

from pathlib import Path

import pyarrow as pa
from deltalake import DeltaTable, write_deltalake

TABLE = Path(__file__).parent / "out" / "reviews"
TEXTS = ["Works as promised.", "It broke on the second day.", "A joy to use.", "The manual is useless."]

if TABLE.exists():
    latest = max(pa.table(DeltaTable(TABLE).scan(["id"]))["id"].to_pylist())
    write_deltalake(TABLE, pa.table({"id": [latest + 1], "text": [f"Still fine after {latest} weeks."]}), mode="append")
    DeltaTable(TABLE).delete(f"id = {latest - len(TEXTS) + 1}")
else:
    write_deltalake(TABLE, pa.table({"id": range(1, len(TEXTS) + 1), "text": TEXTS}))
print(f"{TABLE} is at version {DeltaTable(TABLE).version()}.")
