"""What it costs to run jobs as another OS user than the server's. It needs root, and uses the user `nobody`."""

import os
import tempfile
from collections.abc import Iterator
from functools import partial

from batchctl import Client
from benchmarks.figures import Figure
from benchmarks.machine import SLOTS
from benchmarks.peers import starters
from benchmarks.plan import Plan, seconds
from benchmarks.server import serving

TASKS = 10_000
WARM_UP = 50


def _rate(client: Client, count: int) -> float:
    def run() -> None:
        assert client.submit(starters.COMMAND, array=count).wait().tasks.succeeded == count

    return count / seconds(run)


def measure(plan: Plan) -> Iterator[Figure]:
    count = plan.size(TASKS, least=WARM_UP)
    work = f"{count:,} tasks of `sh -c 'echo hi'` as another OS user"
    if os.geteuid() != 0:
        yield Figure(work)
        return
    with tempfile.TemporaryDirectory() as users:  # The plan's own directory is closed to others.
        os.chmod(users, 0o711)
        options = "--cpus", str(SLOTS), "--run-as", "submitter", "--set", f"users_directory={users}"
        with serving(plan.directory(), *options) as server:
            tokens = [server.command("token", "create", user, "--os-user", user) for user in ("nobody", "root")]
            with Client(server.address, token=tokens[0]) as other, Client(server.address, token=tokens[1]) as own:
                for client in (other, own):
                    _rate(client, WARM_UP)
                rates = plan.take_turns({"other": partial(_rate, other, count), "own": partial(_rate, own, count)})
    yield Figure(work, "tasks/s", rates["other"], "As the server's user", rates["own"])
