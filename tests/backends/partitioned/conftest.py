import os
from unittest import mock

import pytest


@pytest.fixture(scope="package")
def dask_workers():
    """A Dask cluster of two worker processes on loopback. One that dies is replaced."""
    distributed = pytest.importorskip("distributed")
    # Starting workers sets OMP_NUM_THREADS in this process too.
    with (
        mock.patch.dict(os.environ),
        distributed.LocalCluster(
            n_workers=2,
            threads_per_worker=1,
            host="127.0.0.1",
            dashboard_address=None,
            scheduler_kwargs={"dashboard_address": "127.0.0.1:0"},
        ) as started,
    ):
        yield started


@pytest.fixture
def client(dask_workers):
    with dask_workers.get_client() as connected:
        connected.wait_for_workers(2)
        yield connected


@pytest.fixture(params=["threads", "distributed"])
def scheduler(request):
    if request.param == "distributed":
        request.getfixturevalue("client")
    return request.param
