"""How many GetJobStatus calls a second, against an empty `grpc.aio` handler under the same load.

32 callers share one client process, over TCP on loopback, and the two servers take turns. Ours checks the
caller's uid on every call and answers for a random one of 1,000 stored jobs.
"""

import asyncio
import itertools
import random
import subprocess
import sys
import time

import grpc

from batchctl.jobs.v1 import jobs_pb2 as pb
from batchctl.jobs.v1 import jobs_pb2_grpc as rpc
from harness import CHANNEL_OPTIONS, batchctl_server, print_machine, spread

CALLERS = 32
JOBS = 1000
ROUNDS = 15
SECONDS = 1.0


async def serve_nothing() -> None:
    class Empty(rpc.JobsServiceServicer):
        async def GetJobStatus(self, request, context):
            return pb.GetJobStatusResponse()

    server = grpc.aio.server()
    rpc.add_JobsServiceServicer_to_server(Empty(), server)
    port = server.add_insecure_port("127.0.0.1:0")
    await server.start()
    print(f"127.0.0.1:{port}", flush=True)
    await server.wait_for_termination()


async def rate(stub: rpc.JobsServiceStub, statuses_per_reply: int) -> float:
    requests = itertools.cycle([pb.GetJobStatusRequest(job_ids=[n + 1]) for n in random.sample(range(JOBS), JOBS)])
    start = time.perf_counter()

    async def caller() -> int:
        calls = 0
        while time.perf_counter() - start < SECONDS:
            reply = await stub.GetJobStatus(next(requests))
            assert len(reply.job_statuses) == statuses_per_reply
            calls += 1
        return calls

    return sum(await asyncio.gather(*(caller() for _ in range(CALLERS)))) / (time.perf_counter() - start)


async def compare(our_address: str, empty_address: str) -> None:
    async with (
        grpc.aio.insecure_channel(our_address, CHANNEL_OPTIONS) as our_channel,
        grpc.aio.insecure_channel(empty_address, CHANNEL_OPTIONS) as empty_channel,
    ):
        ours, empty = rpc.JobsServiceStub(our_channel), rpc.JobsServiceStub(empty_channel)
        await asyncio.gather(*(ours.AddJob(pb.AddJobRequest()) for _ in range(JOBS)))
        rounds = [(await rate(ours, 1), await rate(empty, 0)) for _ in range(ROUNDS + 1)][1:]
    print(f"batchctl       {spread([our for our, _ in rounds], ',.0f')} calls/s")
    print(f"empty handler  {spread([base for _, base in rounds], ',.0f')} calls/s")
    print(f"ratio          {spread([our / base for our, base in rounds])}; target: 0.8 or more")


def main() -> None:
    print_machine()
    with (
        batchctl_server() as server,
        subprocess.Popen([sys.executable, __file__, "--empty"], stdout=subprocess.PIPE, text=True) as empty,
    ):
        try:
            asyncio.run(compare(server.address, empty.stdout.readline().strip()))
        finally:
            empty.terminate()


if __name__ == "__main__":
    asyncio.run(serve_nothing()) if "--empty" in sys.argv else main()
