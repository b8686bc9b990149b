"""Every backend, as a way to route the public API through it."""

import itertools
import logging
import math
import os
from functools import cache
from itertools import pairwise
from unittest import mock

import array_api_strict
import numpy as np

from gpukmeans.backends import uncompiled
from gpukmeans.backends.cpu.runtime import compiler, launch
from gpukmeans.backends.opportunistic import OpportunisticRows
from gpukmeans.backends.partitioned.streamed import StreamedRows
from gpukmeans.backends.reference import ReferenceRows
from gpukmeans.memory.budget import Keep, PartPlan
from gpukmeans.placement import selection
from gpukmeans.placement.devices import Cpu
from tests.support import cuda

host_rows = selection.host_rows


def strict_rows(values, weights, setting):
    dtype = np.float32 if values.dtype == np.float16 else values.dtype.newbyteorder("=")
    values = array_api_strict.asarray(np.array(values, dtype, order="C"))
    weights = None if weights is None else array_api_strict.asarray(weights)
    return ReferenceRows(values, weights, setting)


def three_parts(values, weights, setting):
    """Parts that keep only their labels, everything, and nothing."""
    edges = sorted({0, len(values) // 7, len(values) * 2 // 3, len(values)})
    keeps = Keep.LABELS, Keep.ROWS, Keep.NOTHING
    shares = [PartPlan(*rows, keep) for rows, keep in zip(pairwise(edges), keeps, strict=False)]
    return StreamedRows(values, weights, setting, Cpu(), shares)


@cache
def local_cluster():
    """Two workers in this process, on loopback."""
    from distributed import LocalCluster

    with mock.patch.dict(os.environ):
        return LocalCluster(
            n_workers=2,
            threads_per_worker=1,
            processes=False,
            memory_limit=None,  # a worker would count all of this process, and might pause
            silence_logs=logging.CRITICAL,
            protocol="tcp",
            host="127.0.0.1",
            dashboard_address=None,
            scheduler_kwargs={"dashboard_address": "127.0.0.1:0"},
        )


def routed_through(make_rows):
    return lambda monkeypatch: monkeypatch.setattr(selection, "host_rows", make_rows)


def with_missing_kernels(monkeypatch, period=7):
    """Rows that fall back on NumPy, as if the kernel of every so many launches were missing."""
    calls, launched = itertools.count(1), launch.Launch.__call__

    def sometimes_missing(*arguments):
        if not compiler.may_compile.get() and next(calls) % period == 0:
            raise compiler.NotCompiled
        return launched(*arguments)

    monkeypatch.setattr(launch.Launch, "__call__", sometimes_missing)
    monkeypatch.setattr(selection, "host_rows", OpportunisticRows)
    monkeypatch.setattr(uncompiled, "SECONDS_TO_COMPILE", math.inf)
    monkeypatch.setattr(uncompiled.numpy_time, "seconds", 0.0)
    monkeypatch.setattr(uncompiled.numpy_time, "repays_compiling", False)


BACKENDS = {
    "cuda": cuda.route,
    "cpu": routed_through(host_rows),
    "numpy": routed_through(uncompiled.UncompiledRows),
    "strict": routed_through(strict_rows),
    "parts": routed_through(three_parts),
}
