"""A `grpc.aio` server that does as little as it can, in a process of its own."""

import asyncio
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import grpc

from batchctl.jobs.v1 import jobs_pb2 as pb
from batchctl.jobs.v1 import jobs_pb2_grpc as rpc
from benchmarks.isolation import ROOT

_CHUNK = 64 * 1024  # the most that a message of our TailLogs holds


class _Service(rpc.JobsServiceServicer):
    async def GetJobStatus(self, request, context):
        return pb.GetJobStatusResponse()

    async def TailLogs(self, request, context):
        with open(sys.argv[1], "rb", buffering=0) as log:  # noqa: ASYNC230
            while chunk := log.read(_CHUNK):
                yield pb.TailLogsResponse(log_line=chunk)


@contextmanager
def serving(log: Path | str = "") -> Iterator[str]:
    """Gives its address."""
    with subprocess.Popen([sys.executable, "-m", __name__, log], stdout=subprocess.PIPE, text=True, cwd=ROOT) as server:
        try:
            yield server.stdout.readline().strip()
        finally:
            server.terminate()


async def _serve() -> None:
    server = grpc.aio.server()
    rpc.add_JobsServiceServicer_to_server(_Service(), server)
    port = server.add_insecure_port("127.0.0.1:0")
    await server.start()
    print(f"127.0.0.1:{port}", flush=True)
    await server.wait_for_termination()


if __name__ == "__main__":
    asyncio.run(_serve())
