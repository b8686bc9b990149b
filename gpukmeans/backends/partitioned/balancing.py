"""Which worker of a Dask cluster gets which chunks, and in how many groups."""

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

    A worker's *load* is its number of rows for each thread. A chunk stays where it is, unless that
    would overload the worker. The others go, largest first, to where they leave the least load.
    """
    # No layout has a lower peak. The second term counts if there are few chunks for each worker.
    target = max(sum(sizes) / sum(threads.values()), max(sizes) / max(threads.values()))
    loads = dict.fromkeys(threads, 0.0)
    chunks_of, to_move = defaultdict(list), []
    for index, size in sorted(enumerate(sizes), key=lambda chunk: -chunk[1]):
        alive = [worker for worker in locations[index] if worker in loads]
        worker = min(alive, key=loads.__getitem__, default=None)
        if worker is not None and loads[worker] + size / 2 / threads[worker] <= target:
            chunks_of[worker].append(index)
            loads[worker] += size / threads[worker]
        else:
            to_move.append(index)
    for index in to_move:
        load, worker = min((loads[each] + sizes[index] / threads[each], each) for each in loads)
        chunks_of[worker].append(index)
        loads[worker] = load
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
