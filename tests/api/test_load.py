"""Many callers at once."""

import asyncio

import grpc

from batchctl.jobs.v1 import jobs_pb2 as sky
from batchctl.jobs.v1.jobs_pb2_grpc import JobsServiceStub
from harness.server import OPTIONS


def test_200_clients_beside_200_followers_see_no_error(serve, gate):
    server = serve("--cpus", "8")
    followed = server.queue(f"echo first; {gate}; echo last")

    async def client():
        async with grpc.aio.insecure_channel(server.address, OPTIONS) as channel:
            stub, job_ids = JobsServiceStub(channel), []
            for _ in range(3):
                job_id = (await stub.AddJob(sky.AddJobRequest())).job_id
                await stub.QueueJob(sky.QueueJobRequest(job_id=job_id, codegen="true"))
                job_ids.append(job_id)
            request = sky.GetJobStatusRequest(job_ids=job_ids)
            while set((await stub.GetJobStatus(request)).job_statuses.values()) != {sky.JOB_STATUS_SUCCEEDED}:
                pass
            return job_ids

    async def follower():
        async with grpc.aio.insecure_channel(server.address, OPTIONS) as channel:
            stream = JobsServiceStub(channel).TailLogs(sky.TailLogsRequest(job_id=followed, follow=True))
            return "".join([reply.log_line async for reply in stream])

    async def everybody():
        followers = asyncio.gather(*(follower() for _ in range(200)))
        added = await asyncio.gather(*(client() for _ in range(200)))
        gate.open()
        return added, await followers

    added, logs = asyncio.run(everybody())

    assert sorted(job_id for job_ids in added for job_id in job_ids) == list(range(2, 602))
    assert logs == ["first\nlast\n"] * 200
    assert len(server.output.splitlines()) == 1
