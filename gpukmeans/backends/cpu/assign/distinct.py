"""Find equal rows, so that Lloyd can label and sum each of them once.

Each task merges the equal rows of its own run of rows, with a hash table that fits in the cache.
A row that occurs in several runs stays once in each, which costs some speed but changes no result.
"""

from functools import cache
from typing import Any, NamedTuple

import numpy as np

from gpukmeans.backends.cpu.base import CpuRowsBase
from gpukmeans.backends.cpu.runtime import simd
from gpukmeans.backends.cpu.runtime.compiler import helper, kernel
from gpukmeans.backends.cpu.runtime.features import F64_LANES
from gpukmeans.backends.cpu.runtime.launch import task_range
from gpukmeans.backends.cpu.runtime.loader import load_some_values
from gpukmeans.backends.cpu.runtime.simd import read, write
from gpukmeans.backends.cpu.runtime.source import Source
from gpukmeans.backends.cpu.runtime.task_queue import claimed

# These are estimates. `python -m bench --workloads pixels skin` shows their joint effect.
ROWS_PER_RUN = 1 << 16  # with fewer rows in all, sampling them is not worth its time
MAX_SHARE = 0.5  # of the rows; if more are distinct, finding them takes longer than it saves
_SAMPLE_ROWS = 1 << 11
_SLOTS_PER_ROW = 2
_MAX_PROBES = 32  # a row that finds no slot in so many counts as distinct, which bounds the time

_GOLDEN = 0x61C8864680B583EB  # 2⁶⁴ × (1 − 1/φ), the multiplier of Fibonacci hashing


class DistinctRows(NamedTuple):
    ids: Any  # (m,) int64 rows that stand for all
    copies: Any  # (m,) int32 how many each stands for
    inverse: Any  # (n,) int64 the position in `ids` of the one that stands for each row


@helper
def _hash(source: Source, row: int, factors: Any) -> int:
    """Equal rows have equal sums of products, and other rows rarely do."""
    width, total = source.values.shape[1], simd.splat(0.0, F64_LANES)
    for column in range(0, width, F64_LANES):
        values = load_some_values(source, row * width + column, width - column, F64_LANES)
        total += values * simd.load(factors, column, F64_LANES)
    halves = simd.as_int32(simd.splat(simd.reduce_sum(total), 1))
    return (simd.reduce_sum(halves) * _GOLDEN) >> 32


@helper
def _are_equal(source: Source, row: int, other: int) -> bool:
    width, differing = source.values.shape[1], 0
    for column in range(0, width, F64_LANES):
        own = load_some_values(source, row * width + column, width - column, F64_LANES)
        theirs = load_some_values(source, other * width + column, width - column, F64_LANES)
        differing |= simd.bitmask(own != theirs)
    return differing == 0


@kernel
def _merge_runs(
    queue: Any, source: Source, factors: Any, slots: Any, found: DistinctRows, sizes: Any
) -> None:
    """Fill each run's own range of `found`, and note in `sizes` how many rows stand for it.

    `slots` is the hash table, whose size is a power of two. `inverse` counts from the run's start.
    """
    for task in claimed(queue):
        first, size = task * ROWS_PER_RUN, 0
        stop = min(first + ROWS_PER_RUN, len(source.values))
        for slot in range(slots.size):
            write(slots, slot, -1)
        for row in range(first, stop):  # a loop of its own, so that the hashes overlap in time
            write(found.inverse, row, _hash(source, row, factors))
        for row in range(first, stop):
            start, place = read(found.inverse, row), size
            for probe in range(start, start + _MAX_PROBES):
                entry = read(slots, probe & slots.size - 1)
                if entry < 0:
                    write(slots, probe & slots.size - 1, size)
                    break
                if _are_equal(source, row, read(found.ids, first + entry)):
                    place = entry
                    break
            if place == size:
                write(found.ids, first + size, row)
                write(found.copies, first + size, 0)
                size += 1
            write(found.copies, first + place, read(found.copies, first + place) + 1)
            write(found.inverse, row, place)
        sizes[task] = size


@cache
def _sample_ids() -> np.ndarray:
    return np.sort(np.random.default_rng(0).choice(ROWS_PER_RUN, _SAMPLE_ROWS, replace=False))


def _merge(rows: CpuRowsBase) -> DistinctRows:
    (count, width), tasks = rows.shape, task_range(rows.shape[0], ROWS_PER_RUN)
    found = DistinctRows(*(np.empty(count, dtype) for dtype in (np.int64, np.int32, np.int64)))
    factors, sizes = np.cos(np.arange(1.0, 1 + width + F64_LANES)), np.empty(len(tasks), np.int64)
    slots = _SLOTS_PER_ROW << (min(count, ROWS_PER_RUN) - 1).bit_length()
    rows.run(
        _merge_runs,
        tasks,
        count * (6 + width / 2),
        lambda _: (rows.source, factors, np.empty(slots, np.int32), found, sizes),
    )
    used, before = [], 0
    for first, size in zip(range(0, count, ROWS_PER_RUN), sizes.tolist(), strict=True):
        found.inverse[first : first + ROWS_PER_RUN] += before
        used.append(slice(first, first + size))
        before += size
    ids, copies = (np.concatenate([own[run] for run in used]) for own in found[:2])
    return DistinctRows(ids, copies, found.inverse)


def _expected_distinct(copies: np.ndarray) -> float:
    """In a whole run, given the copies in a sample of it (Chao 1984; Shen, Chao and Lin 2003)."""
    once, twice = np.count_nonzero(copies == 1), np.count_nonzero(copies == 2)
    unseen = 1 + once * (once - 1) / (2 * twice + 2)
    chance = once / (_SAMPLE_ROWS * unseen + once)  # that a further row is a given unseen one
    return len(copies) + unseen * (1 - (1 - chance) ** (ROWS_PER_RUN - _SAMPLE_ROWS))


def distinct_rows(rows: CpuRowsBase) -> DistinctRows | None:
    """The distinct rows of one table, or None if they are too many to be worth it."""
    count = rows.shape[0]
    if count < ROWS_PER_RUN:
        return None
    sample = rows.take(_sample_ids() + (count - ROWS_PER_RUN) // 2)
    if _expected_distinct(_merge(sample).copies) > MAX_SHARE * ROWS_PER_RUN:
        return None
    found = _merge(rows)
    return found if len(found.ids) <= MAX_SHARE * count else None
