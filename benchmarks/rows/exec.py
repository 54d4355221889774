"""A keystroke's echo through `batchctl exec -t`, and the rate of `batchctl run --stdin` against a bare gRPC stream."""

import os
import subprocess
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path

from batchctl.client.processes import PIECE_SIZE
from batchctl.v1.exec_service_pb2 import ExecRequest
from batchctl.v1.exec_service_pb2_grpc import ExecServiceStub
from benchmarks.figures import Figure, Target
from benchmarks.growth import Cost
from benchmarks.peers import bare_grpc
from benchmarks.plan import Plan, seconds
from benchmarks.rows.latency import milliseconds
from benchmarks.rows.output import amount
from benchmarks.server import BATCHCTL, Server, channel_to, serving

BYTES = 2 * 10**9
KEYS_A_ROUND = 100


@contextmanager
def terminal_of_cat(server: Server) -> Iterator[int]:
    """The remote terminal echoes nothing itself, so each key goes to `cat` and back."""
    ours, theirs = os.openpty()
    job_id, line = server.submit(command=["sleep", "3600"]), "stty raw -echo; printf '>'; exec cat"
    command = [BATCHCTL, "exec", str(job_id), "-t", "--", "sh", "-c", line]
    with subprocess.Popen(command, stdin=theirs, stdout=theirs, env=_environment(server)) as process:
        try:
            os.close(theirs)
            assert os.read(ours, 1) == b">"
            yield ours
        finally:
            process.kill()
            os.close(ours)
            server.cancel(job_id)


def echo(terminal: int) -> None:
    os.write(terminal, b"k")
    assert os.read(terminal, 1) == b"k"


def our_seconds(server: Server, file: Path) -> float:
    def run() -> None:
        with open(file, "rb") as stdin:
            command = [BATCHCTL, "run", "--stdin", "--", "wc", "-c"]
            assert int(subprocess.check_output(command, stdin=stdin, env=_environment(server))) == file.stat().st_size

    return seconds(run)


def bare_seconds(address: str, file: Path) -> float:
    def send() -> None:
        with channel_to(address) as channel, open(file, "rb", buffering=0) as stdin:
            requests = (ExecRequest(stdin=piece) for piece in iter(partial(stdin.read, PIECE_SIZE), b""))
            [reply] = ExecServiceStub(channel).Exec(requests)
        assert reply.stdin_offset == file.stat().st_size

    return seconds(send)


def measure(plan: Plan) -> Iterator[Figure]:
    size, file = plan.size(BYTES), _input_file(plan)
    with serving(plan.directory()) as server, bare_grpc.serving() as address:
        with terminal_of_cat(server) as terminal:
            keys = partial(milliseconds, partial(echo, terminal), plan.size(KEYS_A_ROUND, least=10))
            echoes = plan.take_turns({"ours": keys})["ours"]
        sides = {"ours": partial(our_seconds, server, file), "bare": partial(bare_seconds, address, file)}
        sides["bare"]()  # Fills the page cache.
        ours, theirs = ([size / 1e6 / took for took in times] for times in plan.take_turns(sides).values())
    yield Figure("A keystroke's echo through `exec -t`", "ms", echoes, target=Target("at most", 10))
    yield Figure(_work(size), "MB/s", ours, "A bare gRPC stream", theirs, Target("at least", 0.5))


def cost(plan: Plan) -> Cost:
    with serving(plan.directory()) as server:
        return Cost(_work(plan.size(BYTES)), our_seconds(server, _input_file(plan)), server.peak_megabytes())


def _input_file(plan: Plan) -> Path:
    """A hole, so that no disk is measured."""
    with open(file := plan.directory() / "input", "wb") as opened:
        opened.truncate(plan.size(BYTES))
    return file


def _environment(server: Server) -> dict[str, str]:
    """Over loopback, as the bare stream goes."""
    return {"PATH": os.defpath, "BATCHCTL_SERVER": server.address}


def _work(size: int) -> str:
    return f"`run --stdin` of {amount(size)}"
