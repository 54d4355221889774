import pytest

from harness.registry import Registry


@pytest.fixture(scope="module")
def registry():
    registry = Registry()
    yield registry
    registry.close()
