"""What a pool's worker finds on a node of Ray."""

import sys

import pytest


@pytest.mark.xdist_group("one Ray")
@pytest.mark.parametrize("server", ["ray"], indirect=True)
@pytest.mark.parametrize(("flags", "has_the_sdk"), [(["-S"], False), ([], True)], ids=["not installed", "installed"])
def test_the_workers_module_is_lent_and_hides_no_installation(server, client, worker_of, flags, has_the_sdk):
    _, *arguments = worker_of("print(hasattr(batchctl, '__version__'))")
    pool = client.create_pool("lent", [sys.executable, *flags, *arguments], size=1)
    try:
        assert server.output_of(pool="lent") == f"{has_the_sdk}\n"
    finally:
        pool.delete()
