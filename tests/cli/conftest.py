import pytest


@pytest.fixture
def b(server):
    """The command, on the home of the shared server."""
    return server.cli
