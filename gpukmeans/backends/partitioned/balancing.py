"""Which worker of a Dask cluster gets which chunks, and in how many groups."""

import heapq
import itertools
from collections import defaultdict
from collections.abc import Mapping, Sequence

# Moving chunks costs the transfer and their workers' caches, so it must shorten a pass by this
# share. The value is a judgement, and was not tuned.
_MIN_GAIN = 0.1

# For each worker, the sorted indices of its chunks.
Layout = dict[str, list[int]]


def distribute_chunks(
    sizes: Sequence[int], locations: Sequence[Sequence[str]], threads: Mapping[str, int]
) -> Layout:
    """The chunks for each worker, given the workers that hold each chunk now.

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
    return {worker: sorted(indices) for worker, indices in chunks_of.items()}


def rebalance(
    layout: Layout,
    sizes: Sequence[int],
    locations: Sequence[Sequence[str]],
    threads: Mapping[str, int],
) -> Layout:
    """The layout after workers have joined or left. `threads` lists those that are there now."""

    def largest_load(candidate: Layout) -> float:
        return max(
            sum(sizes[i] for i in own) / threads[worker] for worker, own in candidate.items()
        )

    # A chunk may have copies elsewhere, but its caches are on its own worker.
    owners = {i: [worker] for worker, own in layout.items() if worker in threads for i in own}
    locations = [owners.get(index, holders) for index, holders in enumerate(locations)]
    new = distribute_chunks(sizes, locations, threads)
    if len(owners) < len(sizes) or largest_load(new) <= (1 - _MIN_GAIN) * largest_load(layout):
        return new
    return layout


def group_count(at_least: int, threads: int) -> int:
    """The fewest groups that keep all of a worker's threads busy, each with an equal number."""
    return next(n for n in itertools.count(at_least) if threads % n == 0 or n % threads == 0)
