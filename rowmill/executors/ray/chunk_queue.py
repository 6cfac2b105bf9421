"""A plan's unfinished chunks, which wait for replicas in a Ray queue."""

import asyncio
import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from typing import NamedTuple, TypeVar

import ray
from ray.util.queue import Queue
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from rowmill._util.files import Location
from rowmill.executors.ray.chunk_files import share_chunk
from rowmill.plan import Chunk, Plan

T = TypeVar("T")

_LONGEST_RUN = 8
_SHARING_SECONDS = 0.25


class Attempt(NamedTuple):
    """A replica's try at a chunk, which its death ended. It tells which of the store's files can have its answers."""

    writer: str
    began: float


class Work(NamedTuple):
    chunk: Chunk
    attempts: tuple[Attempt, ...] = ()


def cut_into_runs(chunks: Sequence[T], replicas: int) -> Iterator[list[T]]:
    """Neighbouring chunks share prefixes, so a replica takes a run of them. Runs shorten, so that all end together."""
    start = 0
    while left := len(chunks) - start:
        length = min(_LONGEST_RUN, math.ceil(left / (2 * replicas)))
        yield list(chunks[start : start + length])
        start += length


class ChunkQueue:
    def __init__(self, plan: Plan) -> None:
        self._chunks = [chunk for chunk in plan.chunks if chunk.to_ask]
        self.canary, self.canary_passed = plan.canary, asyncio.Event()
        """The canary goes straight to the first replica, and into the queue only if that dies after its verdict."""
        self.unfinished = {chunk.name: Work(chunk) for chunk in (plan.canary, *self._chunks) if chunk}
        self.finished = {name: asyncio.Event() for name in self.unfinished}
        self.begun: asyncio.Queue[str] = asyncio.Queue()
        """The name of each of the plan's chunks, once, when a replica begins it."""
        self._not_begun = {chunk.name for chunk in self._chunks}
        self._filled = asyncio.Event()

    async def open(self, folder: Location, replicas: int) -> None:
        """`replicas` is how many are expected."""
        # On the driver's node, whose death ends the run anyway.
        here = NodeAffinitySchedulingStrategy(ray.get_runtime_context().get_node_id(), soft=False)
        self.queue = Queue(actor_options={"num_cpus": 0, "scheduling_strategy": here})
        self._folder, self._replicas = folder, replicas
        self.fair_share = sum(chunk.to_ask for chunk in self._chunks) / replicas
        if self.canary:
            self.canary = await asyncio.to_thread(share_chunk, self.canary, folder)
            self.unfinished[self.canary.name] = Work(self.canary)
        else:
            self.canary_passed.set()

    async def fill(self) -> None:
        """A run at a time, so that the first need not wait until all are shared."""
        for run in cut_into_runs(self._chunks, self._replicas):
            shared = await asyncio.gather(*(asyncio.to_thread(share_chunk, chunk, self._folder) for chunk in run))
            self.unfinished |= {chunk.name: Work(chunk) for chunk in shared}
            await self.queue.put_async([Work(chunk) for chunk in shared])
        self._filled.set()

    def note(self, held: Mapping[str, float | None], finished: Iterable[str]) -> None:
        for name in (*finished, *(name for name, began in held.items() if began)):
            if name in self._not_begun:
                self._not_begun.remove(name)
                self.begun.put_nowait(name)
        for name in finished:
            self.unfinished.pop(name, None)
            self.finished[name].set()

    def put_back(self, held: Mapping[str, float | None], writer: str, *, has_stored: bool) -> int:
        """For the chunks of a lost replica, which had this `writer` in the store. Returns how many they are."""
        if has_stored:
            self.canary_passed.set()
        names = [name for name in held if name in self.unfinished]
        for name in names:
            if began := held[name]:
                chunk, attempts = self.unfinished[name]
                self.unfinished[name] = Work(chunk, (*attempts, Attempt(writer, began)))
        self._put(name for name in names if self.canary_passed.is_set())
        return len(names)

    async def has_more(self, is_last: Callable[[], bool]) -> bool:
        """For a replica that has found the queue empty. `is_last` tells that no other replica can hold a chunk."""
        if not self._filled.is_set():
            with suppress(TimeoutError):
                await asyncio.wait_for(self._filled.wait(), _SHARING_SECONDS)
            return True
        if self.queue.empty() and is_last():  # Any that is left was taken by one that died before it could say so.
            self._put(self.unfinished)
        return not self.queue.empty()

    def _put(self, names: Iterable[str]) -> None:
        self.queue.put_nowait_batch(list(cut_into_runs([self.unfinished[name] for name in names], self._replicas)))
