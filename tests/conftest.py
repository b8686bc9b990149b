import pytest
from hypothesis import HealthCheck, settings

from gpukmeans.algorithms.annealing import anneal
from tests.support.backends import BACKENDS

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    max_examples=25,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


@pytest.fixture(params=BACKENDS)
def backend(request, monkeypatch):
    """Runs the test once for each backend, with every call of the public API sent there."""
    BACKENDS[request.param](monkeypatch)
    return request.param


@pytest.fixture
def anneals_all(monkeypatch):
    """Makes the default fit anneal tables of any size."""
    monkeypatch.setattr(anneal, "suits_annealing", lambda shape, k: k > 1)


@pytest.fixture
def anneals_briefly(anneals_all, monkeypatch):
    """The same in few steps, for the slow backends."""
    monkeypatch.setattr(anneal, "STEPS", 8)
    monkeypatch.setattr(anneal, "_run_length", lambda k, width: 1)
    monkeypatch.setattr(anneal, "_RELOCATIONS", 2)
