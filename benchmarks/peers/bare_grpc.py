"""A `grpc.aio` server that does as little as it can, in a process of its own."""

import asyncio
import os
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import grpc

from batchctl.jobs.v1 import jobs_pb2 as pb
from batchctl.jobs.v1 import jobs_pb2_grpc as rpc
from batchctl.v1 import blob_service_pb2_grpc, exec_service_pb2_grpc
from batchctl.v1.blob_service_pb2 import WriteBlobsResponse
from batchctl.v1.exec_service_pb2 import ExecResponse
from benchmarks.isolation import ROOT

_CHUNK = 64 * 1024  # the most that a message of our TailLogs holds


class _Service(rpc.JobsServiceServicer):
    async def GetJobStatus(self, request, context):
        return pb.GetJobStatusResponse()

    async def TailLogs(self, request, context):
        with open(sys.argv[1], "rb", buffering=0) as log:  # noqa: ASYNC230
            while chunk := log.read(_CHUNK):
                yield pb.TailLogsResponse(log_line=chunk)


class _Sink(exec_service_pb2_grpc.ExecServiceServicer):
    async def Exec(self, requests, context):
        yield ExecResponse(stdin_offset=sum([len(request.stdin) async for request in requests]))


class _Receiver(blob_service_pb2_grpc.BlobServiceServicer):
    """Saves the stream durably in the file that it was started with, and checks nothing."""

    async def WriteBlobs(self, requests, context):
        with open(sys.argv[1], "wb", buffering=0) as file:  # noqa: ASYNC230
            async for request in requests:
                file.write(request.pieces[0].data)
            os.fsync(file.fileno())
        return WriteBlobsResponse()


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
    exec_service_pb2_grpc.add_ExecServiceServicer_to_server(_Sink(), server)
    blob_service_pb2_grpc.add_BlobServiceServicer_to_server(_Receiver(), server)
    port = server.add_insecure_port("127.0.0.1:0")
    await server.start()
    print(f"127.0.0.1:{port}", flush=True)
    await server.wait_for_termination()


if __name__ == "__main__":
    asyncio.run(_serve())
