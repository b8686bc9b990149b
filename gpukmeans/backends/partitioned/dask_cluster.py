"""Parts on the workers of a `dask.distributed` cluster, as the client sees them.

Each chunk is a Dask future, and so is each `ChunkGroup`, which caches what a worker has learned
about some of its chunks. A request is one task for each group. It runs on the group's worker, or
elsewhere if that has gone. Between requests, the chunks are shared out again if workers have joined
or left.
"""

import math
import operator
import time
from collections.abc import Callable
from functools import partial, reduce
from typing import Any, NamedTuple

import cloudpickle
import dask
import distributed
import numpy as np

from gpukmeans.backends.datatypes import Array, BirchLimits, Merge, Setting, Subclusters
from gpukmeans.backends.device import Device
from gpukmeans.backends.partitioned import balancing, dask_array
from gpukmeans.backends.partitioned.chunk_groups import WORKER_SHARE, ChunkGroup, GroupSpec
from gpukmeans.backends.partitioned.part import Part, Request
from gpukmeans.backends.partitioned.streamed import slice_weights
from gpukmeans.memory import budget
from gpukmeans.memory.estimate import MemoryEstimate
from gpukmeans.utils.caching import cached_property
from gpukmeans.utils.dask_arrays import chunk_keys, optimized_graph, row_ranges, unique_name

# These follow from the reasons beside them, and were not tuned by measurement.
_GROUP_BYTES = 1 << 30  # larger groups mean fewer tasks, but a task needs all its chunks in memory
_RUNNING_SHARE = 0.2  # of the memory of a worker that must spill, for the chunks of running tasks
_PARTS_PER_WORKER = 8  # merging small chunks leaves about this many, so that the load can be even
_TINY_PART_BYTES = 1 << 20  # below this, a chunk costs the scheduler more than it costs the kernels
_FAN_IN = 8  # the answers that one task merges, and the most that come back to the client
_SHARED_REQUEST_BYTES = 1 << 20  # a larger request is sent as one future, not inside every task
_POLL_SECONDS = 0.2  # between looks for new workers, each of which is a round trip to the scheduler


class _Worker(NamedTuple):
    threads: int
    memory_limit: float


class _Chunk(NamedTuple):
    start: int
    stop: int
    future: distributed.Future


class _Group(NamedTuple):
    worker: str
    chunks: list[_Chunk]
    future: distributed.Future  # of its `ChunkGroup`


class DaskClusterRows(dask_array.DaskRows):
    """Rows on workers. The client works on centres and samples with its CPU, so it needs no GPU."""

    def __init__(
        self,
        client: distributed.Client,
        array: Any,
        weights: np.ndarray | None,
        setting: Setting,
        device: Device,
        estimate: MemoryEstimate,
    ) -> None:
        super().__init__(array, weights, setting, device.host)
        # Refuse too low a limit before anything is computed. Each worker checks again for its rows.
        smallest_chunk = min(size for size in array.chunks[0] if size)
        budget.check_limit(estimate._replace(rows=smallest_chunk), setting.memory_limit)
        self.array = dask_array.row_chunks(array)
        self.worker_device, self.device = device, device.name
        self._client, self._estimate = client, estimate
        self._source = array
        self._last_futures: list[distributed.Future] = []
        self._groups: list[_Group] = []  # those of a worker are consecutive
        self._layout: balancing.Layout = {}
        self._known_workers: set[str] = set()
        self._next_poll = -math.inf

    def _workers(self) -> dict[str, _Worker]:
        while not (found := self._client.scheduler_info(n_workers=-1)["workers"]):
            self._client.wait_for_workers(1)  # none has started yet, or the last has just died
        return {
            address: _Worker(worker["nthreads"], worker["memory_limit"] or math.inf)
            for address, worker in found.items()
        }

    @cached_property
    def _chunks(self) -> list[_Chunk]:
        """The chunks, computed and held on the workers.

        Those that the caller has persisted are used under their own keys. Dask would count them
        again under any other, even though both keys held the same array.
        """
        persisted = _persisted_chunks(self._source)
        array = dask_array.merge_chunks(self.array, self._max_merged_rows(bool(persisted)))
        keys = dict(zip(row_ranges(array), chunk_keys(array), strict=True))
        futures = {rows: persisted[rows] for rows in keys if rows in persisted}
        if missing := {rows: key for rows, key in keys.items() if rows not in futures}:
            computed = self._client.get(optimized_graph(array), [*missing.values()], sync=False)
            futures.update(zip(missing, computed, strict=True))
        for future in distributed.as_completed(futures.values()):
            if future.status != "finished":
                future.result()  # raises the chunk's error
        return [_Chunk(*rows, futures[rows]) for rows in keys]

    def _max_merged_rows(self, is_persisted: bool) -> int:
        """Merging copies the rows. If the originals stay too, it needs room for both."""
        workers, row_bytes = self._workers().values(), self._estimate.row_bytes
        room = WORKER_SHARE * sum(worker.memory_limit for worker in workers)
        is_tight = is_persisted and 2 * self.shape[0] * row_bytes > room
        max_bytes = _TINY_PART_BYTES if is_tight else dask_array.SMALL_PART_BYTES
        return min(max_bytes // row_bytes, self.shape[0] // (_PARTS_PER_WORKER * len(workers)))

    def _current_groups(self) -> list[_Group]:
        """The groups for the next request."""
        if time.monotonic() >= self._next_poll:
            if not self._groups or self._client.nthreads().keys() != self._known_workers:
                self._regroup()
            self._next_poll = time.monotonic() + _POLL_SECONDS
        return self._groups

    def _regroup(self) -> None:
        """Share out the chunks. A worker whose chunks stay the same keeps its groups."""
        chunks, workers = self._chunks, self._workers()
        who_has = self._client.who_has([chunk.future for chunk in chunks])
        layout = balancing.rebalance(
            self._layout,
            [chunk.stop - chunk.start for chunk in chunks],
            [who_has.get(chunk.future.key, ()) for chunk in chunks],
            {address: worker.threads for address, worker in workers.items()},
        )
        changed = {
            address: own for address, own in layout.items() if own != self._layout.get(address)
        }
        kept = layout.keys() - changed.keys()
        groups = [group for group in self._groups if group.worker in kept]
        for address, indices in changed.items():
            groups += self._new_groups(address, workers[address], [chunks[i] for i in indices])
        self._groups, self._layout, self._known_workers = groups, layout, set(workers)

    def _new_groups(self, address: str, worker: _Worker, chunks: list[_Chunk]) -> list[_Group]:
        estimate = self._estimate._replace(rows=sum(stop - start for start, stop, _ in chunks))
        own_bytes, max_bytes = estimate.rows * estimate.row_bytes, float(_GROUP_BYTES)
        if own_bytes > WORKER_SHARE * worker.memory_limit:
            max_bytes = min(max_bytes, _RUNNING_SHARE * worker.memory_limit / worker.threads)
        count = balancing.group_count(math.ceil(own_bytes / max_bytes), worker.threads)
        count, groups = min(count, len(chunks)), []
        for members in np.array_split(range(len(chunks)), count):
            own = [chunks[index] for index in members]
            ranges = [(chunk.start, chunk.stop) for chunk in own]
            weights = [slice_weights(self.weights, *rows) for rows in ranges]
            dtype, device = self.array.dtype, self.worker_device
            build = partial(
                ChunkGroup, GroupSpec(ranges, weights, dtype, estimate, count, self.setting, device)
            )
            with _allow_large_messages():
                future = self._client.submit(
                    build, key=unique_name("group"), workers=[address], allow_other_workers=True
                )
            groups.append(_Group(address, own, future))
        return groups

    def gather(self, request: Request, merge: Merge) -> Any:
        message: Any = cloudpickle.dumps((request, merge))
        if len(message) > _SHARED_REQUEST_BYTES:
            with _allow_large_messages():
                message = self._client.submit(bytes, message, key=unique_name("request"))
        return self._ask_groups(lambda _: message, merge)

    def map_reduce(self, function: Callable[..., Any], merge: Merge, *columns: np.ndarray) -> Any:
        """Each group is sent only its own pieces of the columns."""

        def message(chunks: list[_Chunk]) -> bytes:
            own = ({start: column[start:stop] for start, stop, _ in chunks} for column in columns)
            return cloudpickle.dumps((self.request(Part.apply, function, *own), merge))

        _ = self.profile  # the scan is a request of its own, so it must not start inside this one
        return self._ask_groups(message, merge)

    def _ask_groups(self, message: Callable[[list[_Chunk]], Any], merge: Merge) -> Any:
        """Send each group the message for its chunks, and merge the answers in a tree."""
        groups = self._current_groups()
        messages = [message(group.chunks) for group in groups]
        found = self._map_groups("answer", ChunkGroup.gather, groups, messages)
        while len(found) > _FAN_IN:
            batches = [found[start : start + _FAN_IN] for start in range(0, len(found), _FAN_IN)]
            found = self._map("merge", partial(reduce, merge), batches)
        # Releasing futures sends a message too, and the client sends only one batch of messages in
        # 10 ms. So the last request's futures are released now, where they delay no new task.
        self._last_futures = found
        return reduce(merge, self._client.gather(found))

    def _map_groups(
        self, purpose: str, method: Any, groups: list[_Group], arguments: list[Any]
    ) -> list[Any]:
        """Call `method(group, its chunks, argument)` on each group's worker."""
        keys = _task_keys(purpose, len(groups))
        workers = {key: [group.worker] for key, group in zip(keys, groups, strict=True)}
        futures = [group.future for group in groups]
        chunks = [[chunk.future for chunk in group.chunks] for group in groups]
        with _allow_large_messages(), dask.annotate(workers=workers.get, allow_other_workers=True):
            return self._client.map(method, futures, chunks, arguments, key=keys)

    def _map(self, purpose: str, function: Any, arguments: list[Any]) -> list[Any]:
        return self._client.map(function, arguments, key=_task_keys(purpose, len(arguments)))

    def concatenate(self, request: Request) -> Array:
        return self._lazy_answers(request)

    def leader_phase(self, before: Subclusters, limits: BirchLimits) -> tuple[Subclusters, Array]:
        """The subclusters go from worker to worker, in the order of the chunks."""
        run = partial(ChunkGroup.leader_phase, request=self.request(Part.apply), limits=limits)
        groups = self._current_groups()
        group_of = {(start, stop): group for group in groups for start, stop, _ in group.chunks}
        labels, result = [], (before, None)
        for start, stop in sorted(group_of):
            on_chunk = partial(run, rows=range(start, stop))
            (result,) = self._map_groups(
                "leader-phase", on_chunk, [group_of[start, stop]], [result]
            )
            labels.append(self._map("labels", operator.itemgetter(1), [result])[0].result())
            if len(labels[-1]) < stop - start:  # the limit on the number of subclusters stopped it
                break
        subclusters = self._map("subclusters", operator.itemgetter(0), [result])[0].result()
        return subclusters, np.concatenate(labels)


def _persisted_chunks(array: Any) -> dict[tuple[int, int], distributed.Future]:
    """The futures of those chunks that kernels can read as they are, by their ranges of rows."""
    if len(array.chunks[1]) > 1 or not array.dtype.isnative:
        return {}
    graph = array.__dask_graph__()
    found = zip(row_ranges(array), map(graph.get, chunk_keys(array)), strict=True)
    return {rows: task for rows, task in found if isinstance(task, distributed.Future)}


def _task_keys(purpose: str, count: int) -> list[tuple[str, int]]:
    # Each call gets its own key prefix. If many tasks with few inputs shared one, Dask would run
    # them wherever there is room, and copy their inputs there.
    prefix = unique_name(purpose)
    return [(prefix, index) for index in range(count)]


def _allow_large_messages() -> Any:
    """Silence Dask's advice to `scatter` large arguments: scattered data dies with its worker."""
    return dask.config.set({"distributed.admin.large-graph-warning-threshold": "1 PB"})
