import pytest

from harness.clusters import Network


@pytest.fixture(scope="module")
def network():
    with Network() as network:
        yield network
