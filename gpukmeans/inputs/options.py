"""Check the options that the public functions share, other than their arrays of data."""

import secrets
from collections.abc import Collection
from numbers import Integral, Real
from typing import Any

import numpy as np

from gpukmeans.backends.common.integers import ceil_div
from gpukmeans.backends.datatypes import Setting
from gpukmeans.backends.host.limited_assignment import SizeLimits
from gpukmeans.utils.threads import MAX_THREADS, default_threads

MAX_CLUSTERS = 1 << 24


def whole_number(value: Any, name: str, least: int, most: int | None = None) -> int:
    if isinstance(value, bool) or not isinstance(value, Integral):
        raise TypeError(f"{name} must be an integer, not {value!r}")
    number = int(value)
    if number < least:
        raise ValueError(f"{name} must be at least {least}, not {number}")
    if most is not None and number > most:
        raise ValueError(f"{name} must be at most {most:,}, not {number:,}")
    return number


def share(value: Any, name: str) -> float:
    if isinstance(value, bool) or not isinstance(value, Real):
        raise TypeError(f"{name} must be a number, not {value!r}")
    if not 0 <= float(value) <= 1:
        raise ValueError(f"{name} is a share, from 0 to 1, not {value}")
    return float(value)


def one_of(value: Any, name: str, choices: Collection[str]) -> str:
    if not isinstance(value, str) or value not in choices:
        raise ValueError(f"{name} must be one of {', '.join(map(repr, choices))}, not {value!r}")
    return value


def cluster_count(k: Any, rows: int) -> int:
    count = whole_number(k, "k", 1, MAX_CLUSTERS)
    if count > rows:
        raise ValueError(f"k={count} is more than the {rows} rows of X")
    return count


def refine_rounds(refine: Any) -> int | None:
    """The number of rounds, or None for "auto"."""
    if isinstance(refine, str):
        one_of(refine, "refine", ("auto",))
        return None
    return whole_number(refine, "refine", 0)


def seed_number(seed: Any) -> int:
    """The seed as an integer, so that a run can be repeated even if it was None or a generator."""
    if seed is None:
        return secrets.randbits(63)
    if isinstance(seed, np.random.Generator):
        return int(seed.integers(1 << 63))
    return whole_number(seed, "seed", 0)


def thread_count(threads: Any) -> int:
    if threads is None:
        return default_threads()
    return whole_number(threads, "threads", 1, MAX_THREADS)


def setting(metric: Any, threads: Any, memory_limit: Any) -> Setting:
    if isinstance(memory_limit, float) and memory_limit.is_integer():
        memory_limit = int(memory_limit)  # 2e9 is how people write it
    cosine = one_of(metric, "metric", ("euclidean", "cosine")) == "cosine"
    if memory_limit is not None:
        memory_limit = whole_number(memory_limit, "memory_limit", 1)
    return Setting(cosine, thread_count(threads), memory_limit)


def size_limits(
    min_size: Any, max_size: Any, balanced: Any, k: int, rows: int
) -> SizeLimits | None:
    """The limits for each cluster, or None if there are none. Raises if they are infeasible."""
    if not isinstance(balanced, bool | np.bool):
        raise TypeError(f"balanced must be True or False, not {balanced!r}")
    if min_size is None and max_size is None:
        if not balanced:
            return None
        return SizeLimits(np.full(k, rows // k), np.full(k, ceil_div(rows, k)))
    if balanced:
        raise ValueError("balanced=True sets both limits, so it excludes min_size and max_size")
    least, most = _sizes(min_size, "min_size", k, 0), _sizes(max_size, "max_size", k, rows)
    if sum(least) > rows:
        raise ValueError(f"min_size needs {_sum_of(least)} rows, but X has {rows:,}")
    if sum(most) < rows:
        raise ValueError(f"max_size has room for {_sum_of(most)} rows, but X has {rows:,}")
    for cluster, (low, high) in enumerate(zip(least, most, strict=True)):
        if low > high:
            raise ValueError(f"min_size {low:,} is above max_size {high:,} for cluster {cluster}")
    return SizeLimits(np.array(least, np.int64), np.array([min(size, rows) for size in most]))


def _sizes(value: Any, name: str, k: int, default: int) -> list[int]:
    value = value.tolist() if hasattr(value, "tolist") else value
    if not isinstance(value, list | tuple | range):
        return [default if value is None else whole_number(value, name, 0)] * k
    if len(value) != k:
        raise ValueError(f"{name} must be one number or k={k} of them, not {len(value)}")
    return [whole_number(size, f"each {name}", 0) for size in value]


def _sum_of(sizes: list[int]) -> str:
    product = f"{len(sizes):,} × {sizes[0]:,} = " if min(sizes) == max(sizes) else ""
    return f"{product}{sum(sizes):,}"
