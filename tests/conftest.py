"""Settings and fixtures that every test shares."""

import os

import pytest
from hypothesis import HealthCheck, settings

from tests.support.board import DEFAULT_CPU, Board

os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")  # ONNX Runtime is only a reference here.

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=[HealthCheck.too_slow],
)
settings.load_profile("seeded")


@pytest.fixture
def board(request):
    """Return a Neoverse N1. Use parametrize("board", [CPU], indirect=True) for another core."""
    return Board.find(getattr(request, "param", DEFAULT_CPU))


@pytest.fixture(autouse=True, scope="session")
def _use_temporary_compile_cache(tmp_path_factory):
    """Use one cache per session. Tests that patch the compiler set LOOPWRIGHT_CACHE to "off"."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("LOOPWRIGHT_CACHE", str(tmp_path_factory.mktemp("cache")))
        yield
