import pytest

from tests.support.autotune.lab import Lab


@pytest.fixture
def empty_lab(tmp_path):
    """Yield a lab with no processes and a short keepalive timeout."""
    with Lab(tmp_path, lease_seconds=2) as lab:
        yield lab


@pytest.fixture(scope="module")
def lab(tmp_path_factory):
    """Yield a lab with a tracker and one board, which a module's tests must leave running."""
    with Lab(tmp_path_factory.mktemp("lab")) as lab:
        lab.start_tracker()
        lab.board = lab.start_board()
        yield lab
