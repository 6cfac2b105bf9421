"""The stages on a Ray cluster: a table is cut into shards in the store's bucket, and tasks work on those.

Inference is in `executors/ray/`. Importing this package does not import Ray.
"""

from rowmill.cluster.finishing import prepare_output, with_files
from rowmill.cluster.merging import merge
from rowmill.cluster.planning import plan
from rowmill.cluster.reading import ingest
from rowmill.cluster.sharded_table import ShardedTable, as_task, for_each_shard, transform
from rowmill.cluster.workers import Workers

__all__ = [
    "ShardedTable",
    "Workers",
    "as_task",
    "for_each_shard",
    "ingest",
    "merge",
    "plan",
    "prepare_output",
    "transform",
    "with_files",
]
