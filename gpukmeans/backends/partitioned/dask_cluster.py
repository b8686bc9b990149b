"""Parts on the workers of a `dask.distributed` cluster.

Chunks on the same worker form a `ChunkGroup`, which is one Dask future. A request is one task for
each group, and Dask runs it where the group is. Dask may also spill a group, move it, or compute it
again after a worker dies. The group then starts with empty caches, which costs time but changes no
answer.
"""

import heapq
import operator
import threading
import uuid
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial, reduce
from typing import Any, NamedTuple

import cloudpickle
import dask
import distributed
import numpy as np

from gpukmeans.backends.common.integers import ceil_div
from gpukmeans.backends.datatypes import Array, BirchLimits, Merge, Setting, Subclusters
from gpukmeans.backends.device import Device
from gpukmeans.backends.partitioned import dask_array
from gpukmeans.backends.partitioned.part import Part, Request
from gpukmeans.backends.partitioned.streamed import ask_in_turn, leader_phase_in_turn, slice_weights
from gpukmeans.memory import budget
from gpukmeans.memory.estimate import MemoryEstimate
from gpukmeans.utils.caching import cached_property

# These follow from the reasons beside them, and were not tuned by measurement.
_GROUP_BYTES = 1 << 30  # larger groups mean fewer tasks, but Dask spills and moves a group whole
_PARTS_PER_WORKER = 8  # merging small chunks leaves about this many, so that the load can be even
_FAN_IN = 8  # the answers that one task merges, and the most that come back to the client
_SHARED_REQUEST_BYTES = 1 << 20  # a larger request is sent as one future, not inside every task
_WORKER_SHARE = 0.5  # of a worker's memory limit, for rows and caches; Dask starts to spill at 0.6
_MIN_CACHE_SHARE = 0.15  # of that limit, for caches, even if rows must then be spilled


class GroupSpec(NamedTuple):
    """What a group needs to turn its chunks into parts."""

    ranges: list[tuple[int, int]]  # each chunk's rows
    weights: list[np.ndarray | None]  # each chunk's weights
    estimate: MemoryEstimate  # for all rows on its worker
    group_count: int  # on its worker
    setting: Setting
    device: Device


class ChunkGroup:
    """Chunks on one worker. Their parts are made on first use, and are left out of a pickle."""

    def __init__(self, spec: GroupSpec, *chunks: Any) -> None:
        self._spec, self._chunks, self._device = spec, chunks, spec.device
        self._parts: list[Part] = []
        self._lock = threading.Lock()  # a task that was cancelled may still be running

    def __reduce__(self) -> tuple[Any, ...]:
        return ChunkGroup, (self._spec, *self._chunks)

    def __sizeof__(self) -> int:
        return sum(chunk.nbytes for chunk in self._chunks)

    @contextmanager
    def _locked_parts(self) -> Iterator[list[Part]]:
        with self._lock, self._device.activate() as self._device:
            self._parts = self._parts or self._make_parts(self._device)
            yield self._parts

    def gather(self, message: bytes) -> Any:
        """The merged answers of the parts, to a request that was pickled with its `Merge`."""
        request, merge = cloudpickle.loads(message)
        with self._locked_parts() as parts:
            return parts[0].to_host(reduce(merge, ask_in_turn(parts, request, self._device)))

    def leader_phase(self, before: Any, request: Request, rows: range, limits: BirchLimits) -> Any:
        """`Rows.leader_phase` over one chunk's `rows`. `before` is the previous chunk's result."""
        with self._locked_parts() as parts:
            own = [part for part in parts if part.first_row in rows]
            result = leader_phase_in_turn(own, request, self._device, before[0], limits)
            return parts[0].to_host(result)

    def _make_parts(self, device: Device) -> list[Part]:
        ranges, weights, estimate, group_count, setting, _ = self._spec
        worker = distributed.get_worker()
        setting = replace(setting, threads=ceil_div(worker.state.nthreads, group_count))
        estimate = estimate.on_device(device, *self._chunks)
        allowed = budget.allowed_bytes(estimate, device, setting.memory_limit)
        if device.is_host and (limit := worker.memory_manager.memory_limit):
            spare = _WORKER_SHARE * limit - estimate.rows * estimate.row_bytes
            allowed = min(allowed, int(max(spare, _MIN_CACHE_SHARE * limit)))
        # The groups that run at once split the worker's budget, since each has an active part.
        at_once = min(group_count, worker.state.nthreads)
        allowed, max_rows = allowed // at_once, budget.part_rows(estimate, allowed // at_once)
        part_ranges, data = [], []
        for (first, last), chunk, chunk_weights in zip(ranges, self._chunks, weights, strict=True):
            for start, stop in budget.split_evenly(0, last - first, max_rows):
                part_ranges.append((first + start, first + stop))
                data.append((chunk[start:stop], slice_weights(chunk_weights, start, stop)))
        # All groups keep their caches, so those share the worker's spare budget by their rows.
        share = at_once * sum(stop - start for start, stop in ranges) / estimate.rows
        plans = budget.plan_parts(estimate, part_ranges, allowed, share)
        return [Part(*own, plan, setting, device) for own, plan in zip(data, plans, strict=True)]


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
        self._last_futures: list[distributed.Future] = []

    @cached_property
    def _groups(self) -> list[tuple[distributed.Future, list[tuple[int, int]]]]:
        """Each group, with its chunks' ranges of rows. The groups of a worker are consecutive."""
        client, row_bytes = self._client, self._estimate.row_bytes
        even_rows = self.shape[0] // (_PARTS_PER_WORKER * max(1, len(client.nthreads())))
        max_rows = min(dask_array.SMALL_PART_BYTES // row_bytes, even_rows)
        array = client.persist(dask_array.merge_chunks(self.array, max_rows))
        chunks = sorted(distributed.futures_of(array), key=lambda future: future.key)
        for future in distributed.as_completed(chunks):
            if future.status != "finished":
                future.result()  # raises the chunk's error
        while not (threads := client.nthreads()):  # the last worker has just died
            client.wait_for_workers(1)
        who_has, ranges = client.who_has(chunks), dask_array.row_ranges(array)
        sizes = [stop - start for start, stop in ranges]
        locations = [who_has.get(chunk.key, ()) for chunk in chunks]
        groups = []
        for worker, indices in distribute_chunks(sizes, locations, threads).items():
            estimate = self._estimate._replace(rows=sum(sizes[index] for index in indices))
            count = min(ceil_div(estimate.rows * row_bytes, _GROUP_BYTES), len(indices))
            for members in np.array_split(indices, count):
                own = [ranges[index] for index in members]
                weights = [slice_weights(self.weights, *rows) for rows in own]
                spec = GroupSpec(own, weights, estimate, count, self.setting, self.worker_device)
                groups.append((self._submit_group(spec, [chunks[i] for i in members], worker), own))
        return groups

    def _submit_group(self, spec: GroupSpec, chunks: list[Any], worker: str) -> distributed.Future:
        build, key = partial(ChunkGroup, spec), _unique_key("group")
        with _allow_large_messages():
            return self._client.submit(
                build, *chunks, key=key, workers=[worker], allow_other_workers=True
            )

    def gather(self, request: Request, merge: Merge) -> Any:
        message: Any = cloudpickle.dumps((request, merge))
        if len(message) > _SHARED_REQUEST_BYTES:
            with _allow_large_messages():
                message = self._client.submit(bytes, message, key=_unique_key("request"))
        return self._ask_groups([message] * len(self._groups), merge)

    def map_reduce(self, function: Callable[..., Any], merge: Merge, *columns: np.ndarray) -> Any:
        """Each group is sent only its own pieces of the columns."""

        def message(ranges: list[tuple[int, int]]) -> bytes:
            own = ({start: column[start:stop] for start, stop in ranges} for column in columns)
            return cloudpickle.dumps((self.request(Part.apply, function, *own), merge))

        return self._ask_groups([message(ranges) for _, ranges in self._groups], merge)

    def _ask_groups(self, messages: list[Any], merge: Merge) -> Any:
        """Send each group its message, and merge the answers in a tree."""
        groups = [group for group, _ in self._groups]
        found = self._map("answer", ChunkGroup.gather, groups, messages)
        while len(found) > _FAN_IN:
            batches = [found[start : start + _FAN_IN] for start in range(0, len(found), _FAN_IN)]
            found = self._map("merge", partial(reduce, merge), batches)
        # Releasing futures sends a message too, and the client sends only one batch of messages in
        # 10 ms. So the last request's futures are released now, where they delay no new task.
        self._last_futures = found
        return reduce(merge, self._client.gather(found))

    def _map(self, purpose: str, function: Any, *arguments: list[Any]) -> list[Any]:
        # Each call gets its own key prefix. If many tasks with few inputs shared one, Dask would
        # run them wherever there is room, and copy the chunks there.
        prefix = _unique_key(purpose)
        keys = [(prefix, index) for index in range(len(arguments[0]))]
        with _allow_large_messages():
            return self._client.map(function, *arguments, key=keys)

    def concatenate(self, request: Request) -> Array:
        return self._lazy_answers(request)

    def leader_phase(self, before: Subclusters, limits: BirchLimits) -> tuple[Subclusters, Array]:
        """The subclusters go from worker to worker, in the order of the chunks."""
        run = partial(ChunkGroup.leader_phase, request=self.request(Part.apply), limits=limits)
        group_of = {rows: group for group, ranges in self._groups for rows in ranges}
        labels, result = [], (before, None)
        for start, stop in sorted(group_of):
            on_chunk = partial(run, rows=range(start, stop))
            (result,) = self._map("leader-phase", on_chunk, [group_of[start, stop]], [result])
            labels.append(self._map("labels", operator.itemgetter(1), [result])[0].result())
            if len(labels[-1]) < stop - start:  # the limit on the number of subclusters stopped it
                break
        subclusters = self._map("subclusters", operator.itemgetter(0), [result])[0].result()
        return subclusters, np.concatenate(labels)


def distribute_chunks(
    sizes: Sequence[int], locations: Sequence[Sequence[str]], threads: dict[str, int]
) -> dict[str, list[int]]:
    """The indices of the chunks for each worker, given the workers that hold each chunk now.

    A chunk stays where it is, unless that would overload the worker. The others go, one by one, to
    the worker with the least load, which is its number of rows for each thread.
    """
    mean_load = sum(sizes) / sum(threads.values())
    loads = dict.fromkeys(threads, 0.0)
    chunks_of, to_move = defaultdict(list), []
    for index, size in enumerate(sizes):
        alive = [worker for worker in locations[index] if worker in loads]
        worker = min(alive, key=loads.__getitem__, default=None)
        if worker is not None and loads[worker] + size / 2 / threads[worker] <= mean_load:
            chunks_of[worker].append(index)
            loads[worker] += size / threads[worker]
        else:
            to_move.append(index)
    heap = sorted((load, worker) for worker, load in loads.items())
    for index in to_move:
        load, worker = heap[0]
        chunks_of[worker].append(index)
        heapq.heapreplace(heap, (load + sizes[index] / threads[worker], worker))
    return chunks_of


def _unique_key(purpose: str) -> str:
    return f"gpukmeans-{purpose}-{uuid.uuid4().hex}"


def _allow_large_messages() -> Any:
    """Silence Dask's advice to `scatter` large arguments: scattered data dies with its worker."""
    return dask.config.set({"distributed.admin.large-graph-warning-threshold": "1 PB"})
