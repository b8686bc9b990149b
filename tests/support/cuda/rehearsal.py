"""The hardware command's worker on emulated GPUs, with the peers' calls answered on the CPU.

flashlib crashes on rows of 2 columns, hangs on 4 and refuses 5. On others it gets two labels wrong.
"""

import faulthandler
import os
import signal
import sys
import time
from types import SimpleNamespace

import numpy as np
import pytest

from bench.hardware import cases, extras, peers, worker
from tests.support import oracle
from tests.support.cuda import emulate


def flash_kmeans(x, n_clusters, *, max_iters, tol, init_centroids, backend):
    if x.shape[1] == 2:
        os.kill(os.getpid(), signal.SIGSEGV)
    if x.shape[1] == 4:
        faulthandler.dump_traceback_later(0.1, exit=True)  # the worker's watchdog, sooner
        time.sleep(600)
    if x.shape[1] == 5:
        raise ValueError("5 columns are not supported")
    labels = oracle.labels(x.numpy(), init_centroids.numpy())
    labels[:2] = (labels[:2] + 1) % n_clusters
    return x.new_tensor(labels).int(), init_centroids, max_iters


def main():
    import torch
    from faiss.contrib import e_means

    patch, real = pytest.MonkeyPatch(), e_means.Emeans
    emulate(patch)
    cupy = sys.modules["cupy"]
    patch.setitem(sys.modules, "flashlib", SimpleNamespace(flash_kmeans=flash_kmeans))
    patch.setattr(e_means, "Emeans", lambda d, k, assignment_backend: real(d, k))
    patch.setattr(peers, "_tensor", lambda array: torch.from_numpy(array.get()))
    patch.setattr(peers, "_array", lambda tensor: cupy.asarray(np.asarray(tensor)))
    patch.setattr(extras, "PROBLEMS", 2)
    patch.setattr(cases, "_LONG_RACE_SECONDS", 0)
    worker.main([])


if __name__ == "__main__":
    main()
