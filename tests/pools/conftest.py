import itertools
import sys
import textwrap
from contextlib import suppress

import pytest

import batchctl

NAMES = (f"pool{number}" for number in itertools.count())


def worker_of(body, before=""):
    """The command of a worker that runs `body` for each `task`."""
    loop = f"for task in batchctl.worker.tasks():\n{textwrap.indent(textwrap.dedent(body).strip(), '    ')}"
    return [sys.executable, "-c", f"import os, sys, time, batchctl.worker\n{before}\n{loop}"]


@pytest.fixture
def client(server):
    with batchctl.Client(home=server.home, start_server=False) as client:
        yield client


@pytest.fixture
def new_pool(client):
    pools = []

    def make(body=None, before="", size=1, **options):
        pools.append(client.create_pool(next(NAMES), body and worker_of(body, before), size=size, **options))
        return pools[-1]

    yield make
    for pool in pools:
        with suppress(batchctl.NotFound):
            pool.delete()


@pytest.fixture(name="worker_of")
def worker_of_fixture():
    return worker_of
