import pytest

from harness.clusters import Network, RayCluster


@pytest.fixture(scope="module")
def network():
    with Network() as network:
        yield network


@pytest.fixture
def cluster():
    """With nothing started yet. Ask for it before `serve`, so that it outlasts the servers."""
    with Network() as network, RayCluster(network) as cluster:
        yield cluster
