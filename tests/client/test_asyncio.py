"""What differs under asyncio. The logic is that of the blocking client, and is tested there."""

import asyncio

import pytest

from batchctl import AsyncClient, BatchctlError, InvalidRequest, NotFound
from harness.server import state_of


def test_jobs_are_submitted_and_followed_side_by_side(server, gate):
    async def follow(client, number):
        job = await client.submit(f"{gate}; echo $BATCH_INPUT", inputs=[number])
        return b"".join([piece async for piece in job.logs(follow=True)]), state_of(await job.wait())

    async def main():
        async with AsyncClient(home=server.home) as client:
            followers = asyncio.gather(*(follow(client, number) for number in range(5)))
            await asyncio.to_thread(gate.wait_until_reached, 5)
            gate.open()
            return await followers

    assert asyncio.run(main()) == [(b"%d\n" % number, "SUCCEEDED") for number in range(5)]


def test_errors_are_the_sdks_own(server):
    async def main():
        async with AsyncClient(server.address) as client:
            with pytest.raises(NotFound):
                await anext(client.job(10**9).logs())
            with pytest.raises(InvalidRequest, match="CPUs"):
                await client.submit("true", cpus=10_000, inputs=["x" * 1000] * 5000)

    asyncio.run(main())


def test_cancelling_a_wait_leaves_the_job_and_closing_the_client_is_no_cancellation(server, gate):
    async def main():
        client = AsyncClient(home=server.home)
        job = await client.submit(str(gate))
        waiting = asyncio.create_task(job.wait())
        await asyncio.to_thread(gate.wait_until_reached)

        with pytest.raises(TimeoutError):
            await asyncio.wait_for(job.wait(), 0.05)
        await client.close()
        with pytest.raises(BatchctlError, match="closed"):
            await waiting
        return job.id

    job_id = asyncio.run(main())
    gate.open()
    assert server.outcome(job_id) == "SUCCEEDED"
