"""Parts on the workers of a `dask.distributed` cluster.

Chunks that share a worker form a `Crew`, which is one Dask future. A visit is one task for each
crew, which Dask runs where the crew is. Dask may also spill a crew, move it, or compute it again
after a worker dies. It then starts with an empty cache, which costs time and changes no answer.
"""

from __future__ import annotations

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
from gpukmeans.backends.partitioned.dask_array import (
    SMALL_PART_BYTES,
    DaskRows,
    merged,
    ranges_of,
    row_chunks,
)
from gpukmeans.backends.partitioned.part import Part, Request
from gpukmeans.backends.partitioned.streamed import answers, lead_through, sliced
from gpukmeans.memory import budget
from gpukmeans.memory.budget import MemoryEstimate
from gpukmeans.placement.devices import Cpu, Device
from gpukmeans.utils.caching import cached_property

_CREW_BYTES = 1 << 30  # Dask spills and moves a crew whole
_PARTS_PER_WORKER = 8  # merging small chunks leaves about this many, to even out the load
_FAN_IN = 8  # answers that one task merges, and the most that come back to the client
_SHARED_VISIT_BYTES = 1 << 20  # a larger visit leaves the scheduler once, not once for each crew

# Of a worker's memory limit, rows and caches take the first share; Dask starts to spill at 0.6.
# Caches get the second share even if rows must then be spilled.
_WORKER_SHARE, _LEAST_CACHE_SHARE = 0.5, 0.15


class Orders(NamedTuple):
    """What a crew is told besides its chunks."""

    ranges: list[tuple[int, int]]
    weights: list[np.ndarray | None]
    demand: MemoryEstimate  # of all the rows that its worker has
    crews: int  # on its worker
    setting: Setting
    device: Device


class Crew:
    def __init__(self, orders: Orders, *chunks: Any) -> None:
        self._orders, self._chunks = orders, chunks
        self._device = orders.device
        self._parts: list[Part] = []
        self._lock = threading.Lock()  # a task that was cancelled may still be running

    def __reduce__(self) -> tuple[Any, ...]:
        return Crew, (self._orders, *self._chunks)

    def __sizeof__(self) -> int:
        return sum(chunk.nbytes for chunk in self._chunks)

    @contextmanager
    def _at_work(self) -> Iterator[list[Part]]:
        with self._lock, self._device.current() as self._device:
            self._parts = self._parts or self._make_parts(self._device)
            yield self._parts

    def gather(self, message: bytes) -> Any:
        visit, merge = cloudpickle.loads(message)
        with self._at_work() as parts:
            return parts[0].to_host(reduce(merge, answers(parts, visit, self._device)))

    def leader_phase(
        self, before: tuple[Subclusters, Any], *, visit: Request, rows: range, limits: BirchLimits
    ) -> Any:
        """`Rows.leader_phase` over one chunk, going on from the answer of the chunk before it."""
        with self._at_work() as parts:
            own = [part for part in parts if part.first_row in rows]
            return parts[0].to_host(lead_through(own, visit, self._device, before[0], limits))

    def _make_parts(self, device: Device) -> list[Part]:
        ranges, weights, demand, crews, setting, _ = self._orders
        worker = distributed.get_worker()
        setting = replace(setting, threads=ceil_div(worker.state.nthreads, crews))
        demand = demand.on(device, *self._chunks)
        allowed = budget.available(demand, device, setting.memory_limit)
        if isinstance(device, Cpu) and (limit := worker.memory_manager.memory_limit):
            spare = _WORKER_SHARE * limit - demand.rows * demand.row_bytes
            allowed = min(allowed, int(max(spare, _LEAST_CACHE_SHARE * limit)))
        at_once = min(crews, worker.state.nthreads)
        allowed, most_rows = allowed // at_once, budget.part_rows(demand, allowed // at_once)
        pieces = [
            (start, stop, chunk[rows], sliced(its_weights, rows))
            for (first, last), chunk, its_weights in zip(ranges, self._chunks, weights, strict=True)
            for start, stop in budget.cut(first, last, most_rows)
            for rows in [slice(start - first, stop - first)]
        ]
        portion = at_once * sum(stop - start for start, stop in ranges) / demand.rows
        shares = budget.allot(demand, [piece[:2] for piece in pieces], allowed, portion)
        return [
            Part(*piece[2:], share, setting, device)
            for piece, share in zip(pieces, shares, strict=True)
        ]


class ClusterRows(DaskRows):
    """The client works on centres and samples with its CPU, so it needs no GPU."""

    def __init__(
        self,
        client: distributed.Client,
        array: Any,
        weights: np.ndarray | None,
        setting: Setting,
        device: Device,
        demand: MemoryEstimate,
    ) -> None:
        super().__init__(array, weights, setting, Cpu())
        smallest_chunk = min(size for size in array.chunks[0] if size)
        budget.respect(demand._replace(rows=smallest_chunk), setting.memory_limit)
        self.chunks, self.worker_device, self.device = row_chunks(array), device, device.name
        self._client, self._demand = client, demand
        self._last_round: list[distributed.Future] = []

    @cached_property
    def _crews(self) -> list[tuple[distributed.Future, list[tuple[int, int]]]]:
        """Each crew, with its chunks' ranges of rows. Those of one worker are neighbours."""
        client, demand = self._client, self._demand
        even = demand.rows // (_PARTS_PER_WORKER * max(1, len(client.nthreads())))
        parts = client.persist(merged(self.chunks, min(SMALL_PART_BYTES // demand.row_bytes, even)))
        futures = sorted(distributed.futures_of(parts), key=lambda future: future.key)
        for future in distributed.as_completed(futures):
            if future.status != "finished":
                future.result()  # raises
        while not (threads := client.nthreads()):  # the last worker has just died
            client.wait_for_workers(1)
        holders, ranges = client.who_has(futures), ranges_of(parts)
        sizes = [stop - start for start, stop in ranges]
        dealt = deal(sizes, [holders.get(future.key, ()) for future in futures], threads)
        crews = []
        for worker, held in dealt.items():
            count = sum(sizes[index] for index in held)
            teams = min(-(-count * demand.row_bytes // _CREW_BYTES), len(held))
            for members in np.array_split(held, teams):
                own = [ranges[index] for index in members]
                weights = [sliced(self.weights, slice(*rows)) for rows in own]
                orders = Orders(
                    own,
                    weights,
                    demand._replace(rows=count),
                    teams,
                    self.setting,
                    self.worker_device,
                )
                with _large_messages():
                    crew = client.submit(
                        partial(Crew, orders),
                        *(futures[index] for index in members),
                        key=_key("crew"),
                        workers=[worker],
                        allow_other_workers=True,
                    )
                crews.append((crew, own))
        return crews

    def gather(self, visit: Request, merge: Merge) -> Any:
        message: Any = cloudpickle.dumps((visit, merge))
        if len(message) > _SHARED_VISIT_BYTES:
            with _large_messages():
                message = self._client.submit(bytes, message, key=_key("visit"))
        return self._round([message] * len(self._crews), merge)

    def map_reduce(self, function: Callable[..., Any], merge: Merge, *columns: np.ndarray) -> Any:
        def message(ranges: list[tuple[int, int]]) -> bytes:
            own = ({start: column[start:stop] for start, stop in ranges} for column in columns)
            return cloudpickle.dumps((self.visit(Part.apply, function, *own), merge))

        return self._round([message(ranges) for _, ranges in self._crews], merge)

    def _round(self, messages: list[Any], merge: Merge) -> Any:
        found = self._map("answer", Crew.gather, [crew for crew, _ in self._crews], messages)
        while len(found) > _FAN_IN:
            batches = [found[start : start + _FAN_IN] for start in range(0, len(found), _FAN_IN)]
            found = self._map("merge", partial(reduce, merge), batches)
        # Dropping futures is a message too, and the client sends one batch in 10 ms. So those of
        # the last round go only now, behind this round's tasks.
        self._last_round = found
        return reduce(merge, self._client.gather(found))

    def _map(self, purpose: str, function: Any, *columns: Sequence[Any]) -> list[Any]:
        # A group of its own for each round: Dask would run a large group of tasks with few inputs
        # wherever there is room, and copy the crews there.
        group = _key(purpose)
        keys = [(group, index) for index in range(len(columns[0]))]
        with _large_messages():
            return self._client.map(function, *columns, key=keys)

    def join(self, visit: Request) -> Array:
        return self.lazily(visit)

    def leader_phase(self, before: Subclusters, limits: BirchLimits) -> tuple[Subclusters, Array]:
        """The subclusters go from worker to worker, in the order of the chunks."""
        visit, labels, step = self.visit(Part.apply), [], (before, None)
        chunks = {rows: crew for crew, ranges in self._crews for rows in ranges}
        for start, stop in sorted(chunks):
            leader_phase = partial(
                Crew.leader_phase, visit=visit, rows=range(start, stop), limits=limits
            )
            (step,) = self._map("lead", leader_phase, [chunks[start, stop]], [step])
            labels.append(self._map("labels", operator.itemgetter(1), [step])[0].result())
            if len(labels[-1]) < stop - start:
                break
        leaders = self._map("leaders", operator.itemgetter(0), [step])[0].result()
        return leaders, np.concatenate(labels)


def deal(
    sizes: Sequence[int], holders: Sequence[Sequence[str]], threads: dict[str, int]
) -> dict[str, list[int]]:
    """The chunks for each worker. One stays where it is unless that would overload the worker."""
    fair = sum(sizes) / sum(threads.values())  # rows for each thread
    loads = dict.fromkeys(threads, 0.0)
    dealt, left_over = defaultdict(list), []
    for index, size in enumerate(sizes):
        worker = min((w for w in holders[index] if w in loads), key=loads.__getitem__, default=None)
        if worker is not None and loads[worker] + size / 2 / threads[worker] <= fair:
            dealt[worker].append(index)
            loads[worker] += size / threads[worker]
        else:
            left_over.append(index)
    lightest = sorted((load, worker) for worker, load in loads.items())
    for index in left_over:
        load, worker = lightest[0]
        dealt[worker].append(index)
        heapq.heapreplace(lightest, (load + sizes[index] / threads[worker], worker))
    return dealt


def _key(purpose: str) -> str:
    return f"gpukmeans-{purpose}-{uuid.uuid4().hex}"


def _large_messages() -> Any:
    """Dask advises `scatter` for these, but scattered data dies with its worker."""
    return dask.config.set({"distributed.admin.large-graph-warning-threshold": "1 PB"})
