"""The stages as on a cluster, but without Ray: each task runs in this process, in a scratch folder of its own."""

from contextlib import contextmanager
from dataclasses import replace

from rowmill.cluster import Workers
from rowmill.executors.online.executor import OnlineExecutor
from rowmill.executors.ray.chunk_files import fetch_chunk
from rowmill.executors.ray.shared_folder import shared_folder


@contextmanager
def workers_here(job, steps, destination, scratch):
    with shared_folder(destination.store.root) as folder:
        yield Workers(folder, scratch)


def executor_here(assignment, plan, on_progress):
    """Asks the shared copies of the chunks, as a replica would."""
    assignment.scratch.mkdir(parents=True, exist_ok=True)

    def fetched(chunk):
        if not (chunk and chunk.shared):
            return chunk
        return replace(fetch_chunk(chunk, assignment.cache.store_root, assignment.scratch), digest=chunk.digest)

    chunks = tuple(map(fetched, plan.chunks))
    plan = replace(plan, chunks=chunks, canary=fetched(plan.canary), answered=fetched(plan.answered))
    return OnlineExecutor(assignment, plan, on_progress)


def use_small_shards(monkeypatch, rows=3):
    monkeypatch.setattr("rowmill.cluster.reading.LEAST_SHARD_ROWS", 1)
    monkeypatch.setattr("rowmill.data.readers.base.BATCH_ROWS", rows)


def run_tasks_here(monkeypatch):
    monkeypatch.setattr("rowmill.pipeline.run.cluster_workers", workers_here)
    monkeypatch.setattr("rowmill.steps.model.create_executor", executor_here)
