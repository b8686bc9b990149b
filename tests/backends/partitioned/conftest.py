import os
from unittest import mock

import pytest


@pytest.fixture(scope="package")
def cluster():
    """Two worker processes on loopback. A worker that dies is replaced."""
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
def client(cluster):
    with cluster.get_client() as connected:
        connected.wait_for_workers(2)
        yield connected


@pytest.fixture(params=["threads", "cluster"])
def scheduler(request):
    if request.param == "cluster":
        request.getfixturevalue("client")
    return request.param
