import pytest
from hypothesis import HealthCheck, settings

from tests.backends import BACKENDS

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
