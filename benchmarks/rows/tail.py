"""How fast TailLogs sends a large log, against a bare stream of the same file."""

import zlib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import partial, reduce

import grpc

from batchctl.jobs.v1 import jobs_pb2 as pb
from benchmarks.figures import Figure, Target
from benchmarks.growth import Cost, in_both_orders
from benchmarks.peers import bare_grpc
from benchmarks.plan import Plan, timed
from benchmarks.rows.output import BYTES, amount, serving_whole_logs
from benchmarks.server import Server, channel_to
from benchmarks.wire import SKYPILOT

LINE = "step 4200 of 9000: loss 0.4321, 1234 samples a second, and nothing else to say"
JOB_ID = 1


@contextmanager
def server_with_log(plan: Plan, size: int) -> Iterator[Server]:
    with serving_whole_logs(plan) as server:
        assert server.run(run=f"head -c {size} < <(yes {LINE})") == JOB_ID
        yield server
        server.first_log(JOB_ID).unlink()


@contextmanager
def beside_bare_stream(plan: Plan, size: int) -> Iterator[tuple[Server, grpc.Channel]]:
    """A server with a log of that size, and a channel to a bare server of the same file."""
    with (
        server_with_log(plan, size) as server,
        bare_grpc.serving(server.first_log(JOB_ID)) as address,
        channel_to(address) as bare,
    ):
        yield server, bare


def megabytes_a_second(channel: grpc.Channel, size: int) -> float:
    """The messages are counted and not parsed, which would be most of the client's work."""
    took, received = timed(lambda: sum(map(len, _messages(channel))))
    assert size < received < 1.01 * size + 100
    return size / took / 1e6


def measure(plan: Plan) -> Iterator[Figure]:
    size = plan.size(BYTES)
    with beside_bare_stream(plan, size) as (server, bare):
        assert _checksum(_messages(server.channel)) == _checksum(_messages(bare))
        sides = {channel: partial(megabytes_a_second, channel, size) for channel in (server.channel, bare)}
        ours, theirs = plan.take_turns(sides).values()
    yield Figure(_work(size), "MB/s", ours, "A bare gRPC stream", theirs, Target("at least", 0.7))


def cost(plan: Plan) -> Cost:
    size = plan.size(BYTES)
    with beside_bare_stream(plan, size) as (server, bare):
        ours, theirs = in_both_orders(
            plan,
            lambda: size / 1e6 / megabytes_a_second(server.channel, size),
            lambda: size / 1e6 / megabytes_a_second(bare, size),
        )
        return Cost(_work(size), ours, server.peak_megabytes(), theirs)


def _messages(channel: grpc.Channel) -> Iterable[bytes]:
    return channel.unary_stream(SKYPILOT + "TailLogs")(pb.TailLogsRequest(job_id=JOB_ID).SerializeToString())


def _checksum(messages: Iterable[bytes]) -> int:
    chunks = (pb.TailLogsResponse.FromString(message).log_line.encode() for message in messages)
    return reduce(lambda so_far, chunk: zlib.crc32(chunk, so_far), chunks, 0)


def _work(size: int) -> str:
    return f"TailLogs of {amount(size)}"
