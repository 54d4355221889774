"""`upload`: one large file against a bare gRPC stream, and an unchanged tree against rsync's check of it."""

import os
import shutil
import subprocess
import sys
import time
from collections.abc import Iterator
from pathlib import Path

from batchctl import Client
from batchctl.trees import PIECE_SIZE
from batchctl.v1.blob_service_pb2 import BlobPiece, WriteBlobsRequest
from batchctl.v1.blob_service_pb2_grpc import BlobServiceStub
from benchmarks import machine
from benchmarks.figures import Figure, Target
from benchmarks.growth import Cost
from benchmarks.peers import bare_grpc
from benchmarks.plan import Plan, seconds, timed
from benchmarks.rows.output import amount
from benchmarks.server import Server, channel_to, serving

BYTES, FILES = 10**9, 10_000
_FILES_A_DIRECTORY = 100
_SETTLING_TIME = 0.05  # A file that has changed more recently is read again by each snapshot.
_CLIENT = """
import sys, batchctl
batchctl.Client(sys.argv[1]).submit("true", upload=sys.argv[2], hold=True)
print("sent", flush=True)
sys.stdin.read()
"""


def measure(plan: Plan) -> Iterator[Figure]:
    os.environ["XDG_CACHE_HOME"] = str(plan.directory())
    with serving(plan.directory()) as server, Client(server.address) as client:
        yield _large_file(plan, client)
        yield from _unchanged_tree(plan, server, client)


def cost(plan: Plan) -> Cost:
    """The memory is that of the client and the server together."""
    size, count, directory = plan.size(BYTES), plan.size(FILES), _tree(plan)
    _fill(directory / "large", size)
    with serving(plan.directory()) as server:
        took, of_client = timed(lambda: _megabytes_of_client(plan, server, directory))
        return Cost(f"An upload of {amount(size)} and {count:,} files", took, of_client + server.peak_megabytes())


def _large_file(plan: Plan, client: Client) -> Figure:
    size, file, copy = plan.size(BYTES), plan.directory() / "large", plan.directory() / "copy"
    _fill(file, size)

    def ours() -> float:
        with open(file, "r+b") as changed:  # So that the server lacks it.
            changed.write(os.urandom(16))
        took, job = timed(lambda: client.submit("true", upload=file.parent, hold=True))
        job.delete()
        return size / 1e6 / took

    def bare() -> float:
        with open(file, "rb", buffering=0) as source:
            pieces = iter(lambda: source.read(PIECE_SIZE), b"")
            took = seconds(lambda: stub.WriteBlobs(WriteBlobsRequest(pieces=[BlobPiece(data=one)]) for one in pieces))
        assert copy.stat().st_size == size
        copy.unlink()
        return size / 1e6 / took

    with bare_grpc.serving(copy) as address, channel_to(address) as channel:
        stub = BlobServiceStub(channel)
        rates, bare_rates = plan.take_turns({"ours": ours, "bare": bare}).values()
    baseline = "A bare gRPC stream into a file"
    return Figure(f"An upload of {amount(size)}", "MB/s", rates, baseline, bare_rates, Target("at least", 0.7))


def _unchanged_tree(plan: Plan, server: Server, client: Client) -> Iterator[Figure]:
    work, directory = f"An unchanged tree of {plan.size(FILES):,} files, submitted again by", _tree(plan)
    if not shutil.which("rsync"):
        yield Figure(f"{work} the SDK")
        return
    rsync = ["rsync", "--archive", f"{directory}/", plan.directory()]
    sides = {
        "the SDK": lambda: client.submit("true", upload=directory, hold=True),
        "the command": lambda: server.command("submit", "--hold", "--upload", str(directory), "true"),
        "rsync": lambda: subprocess.run(rsync, check=True),
    }
    for side in sides.values():
        side()
    times = plan.take_turns({name: lambda side=side: 1000 * seconds(side) for name, side in sides.items()}, times=3)
    theirs = times.pop("rsync")
    for name, ours in times.items():
        yield Figure(f"{work} {name}", "ms", ours, "rsync", theirs, Target("at most", 2))


def _tree(plan: Plan) -> Path:
    root = plan.directory()
    for number in range(plan.size(FILES)):
        (directory := root / f"package{number // _FILES_A_DIRECTORY}").mkdir(exist_ok=True)
        (directory / f"module{number}.py").write_bytes(os.urandom(1000))
    time.sleep(_SETTLING_TIME)
    return root


def _fill(file: Path, size: int) -> None:
    block = os.urandom(PIECE_SIZE)
    with open(file, "wb") as output:
        output.writelines(block[: size - start] for start in range(0, size, PIECE_SIZE))


def _megabytes_of_client(plan: Plan, server: Server, directory: Path) -> float:
    command = [sys.executable, "-c", _CLIENT, server.address, directory]
    environment = os.environ | {"XDG_CACHE_HOME": str(plan.directory())}
    with subprocess.Popen(command, env=environment, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as client:
        assert client.stdout.readline()
        return machine.megabytes(client.pid, "VmHWM")
