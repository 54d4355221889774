"""The `pool` commands."""

import sys
import time
from typing import Annotated

from batchctl import units
from batchctl.cli import exit_codes
from batchctl.cli.arguments import parsing
from batchctl.cli.arguments.job_flags import Command, check_what_runs, flags_for
from batchctl.cli.arguments.parsing import Json
from batchctl.cli.arguments.signatures import Argument, Option
from batchctl.cli.command_client import CommandClient
from batchctl.cli.display import formatting
from batchctl.cli.display.output import print_json, print_listing, print_table, printable, report, say, short_time
from batchctl.cli.transfers import showing_uploads
from batchctl.client.pools import create as create_pool
from batchctl.client.wire.transports import run_blocking
from batchctl.spec.options import PoolOptions
from batchctl.v1 import job_pb2
from batchctl.v1 import pool_service_pb2 as pb

_WAIT_WHILE_LOADING, _LONGEST_WAIT, _POLL_INTERVAL = 2.0, 10.0, 0.05

PoolName = Annotated[str, Argument("NAME", help="The name that jobs give to --pool.")]


def create(
    name: PoolName,
    size: Annotated[int, Option("--size", parser=parsing.count, metavar="N", help="How many workers.")],
    given: Annotated[PoolOptions, flags_for(PoolOptions)],
    command: Command = None,
    as_json: Json = False,
) -> None:
    """Start workers that stay up and take one task after another.

    In Python a worker is one loop: `for task in batchctl.worker.tasks():`.
    Options such as --cpus and --env apply to each worker.
    """
    check_what_runs(command, given, is_required=True)
    with CommandClient() as client:
        with showing_uploads(client):
            reply = run_blocking(create_pool(client.connection, name, command or None, size, given))
        pool = _watch_start(client, name)
        reply.pool.CopyFrom(pool)
    if as_json:
        print_json(reply)
    if pool.HasField("failure"):
        say(f"the pool {name} has stopped, as {pool.failure.message}")
        say(f"`batchctl pool logs {name}` shows any output. Remove it with `batchctl pool rm {name}` to try again.")
        sys.exit(exit_codes.FAILED)
    say(f"made the pool {name} of {units.count(size, 'worker')}. Give it tasks with `batchctl submit --pool {name}`.")
    if note := _note_on(pool):
        say(note)


def ls(as_json: Json = False) -> None:
    """List the pools."""
    with CommandClient() as client:
        pools = client.pools()
    header = ("NAME", "USER", "STATE", "READY", "BUSY", "MODEL", "NOTE")
    hint = "no pools yet. Try: batchctl pool create --help"
    print_listing(pb.ListPoolsResponse(pools=pools), as_json, header, map(_pool_row, pools), if_empty=hint)


def status(name: PoolName, as_json: Json = False) -> None:
    """Show a pool, its workers, and those that have crashed."""
    with CommandClient() as client:
        pool = client.pool(name).get()
    if as_json:
        print_json(pb.GetPoolResponse(pool=pool))
        return
    _print_pool(pool)
    if pool.HasField("failure"):
        say(f"`batchctl pool logs {name}` shows more, and `batchctl pool resize {name} {pool.spec.size}` tries again.")


def logs(
    name: PoolName,
    worker: Annotated[
        int | None, parsing.count_option("--worker", "This worker. Default: the newest with any output.")
    ] = None,
) -> None:
    """Print what a worker has printed outside its tasks."""
    with CommandClient() as client:
        sys.stdout.buffer.writelines(client.pool(name).logs(worker))


def resize(
    name: PoolName,
    size: Annotated[int, Argument("N", parser=parsing.count, help="How many workers.")],
    as_json: Json = False,
) -> None:
    """Change how many workers a pool has. A stopped pool starts again."""
    with CommandClient() as client:
        pool = client.pool(name).resize(size)
    report(pb.ResizePoolResponse(pool=pool), as_json, f"the size of {name} is now {size}")


def rm(name: PoolName, as_json: Json = False) -> None:
    """Remove a pool. Its unfinished jobs fail."""
    with CommandClient() as client:
        client.pool(name).delete()
    report(pb.DeletePoolResponse(), as_json, f"removed {name}")


def _watch_start(client: CommandClient, name: str) -> pb.Pool:
    """Waits a few seconds, which is long enough to catch a mistyped program or a missing module."""
    began = time.monotonic()
    while (pool := client.pool(name).get()).state == pb.POOL_STATE_WARMING:
        has_crashed = pool.wait_reason.kind == job_pb2.WAIT_KIND_BACKOFF
        is_queued = pool.HasField("wait_reason") and not has_crashed and not pool.workers
        is_loading = not has_crashed and any(worker.pid for worker in pool.workers)
        if is_queued or time.monotonic() > began + (_WAIT_WHILE_LOADING if is_loading else _LONGEST_WAIT):
            break
        time.sleep(_POLL_INTERVAL)
    return pool


def _print_pool(pool: pb.Pool) -> None:
    workers = f"{units.count(pool.spec.size, 'worker')} of {formatting.shape(pool.spec.worker.resources)}"
    print(printable(f"pool {pool.spec.name} is {formatting.enum_name(pool)}, with a size of {workers}"))
    if note := _note_on(pool):
        print(printable(note))
    if pool.workers:
        print_table([("WORKER", "NODE", "PID", "GPUS", "DOING"), *map(_worker_row, pool.workers)])
    if pool.crashed_workers:
        print(f"\nthe latest crashes. `batchctl pool logs {pool.spec.name} --worker N` prints a worker's log:")
        print_table([("WORKER", "NODE", "ENDED", "CAUSE"), *map(_crash_row, pool.crashed_workers)])


def _note_on(pool: pb.Pool) -> str:
    if pool.failure.message:
        return pool.failure.message
    return f"a worker {pool.wait_reason.message}" if pool.wait_reason.message else ""


def _pool_row(pool: pb.Pool) -> tuple[str, ...]:
    spec = pool.spec
    ready = sum(worker.ready for worker in pool.workers)
    busy = sum(worker.HasField("job_id") for worker in pool.workers)
    model = "/".join(filter(None, (spec.model_id, spec.build_id)))
    cells = f"{ready} of {spec.size}", str(busy), model or "-", _note_on(pool) or "-"
    return spec.name, pool.user, formatting.enum_name(pool), *cells


def _worker_row(worker: pb.Worker) -> tuple[str, ...]:
    if worker.HasField("job_id"):
        doing = f"job {worker.job_id}"
    else:
        doing = "waiting" if worker.ready else "not ready"
    return str(worker.number), worker.node, str(worker.pid or "-"), ",".join(worker.gpu_ids) or "-", doing


def _crash_row(worker: pb.CrashedWorker) -> tuple[str, ...]:
    return str(worker.number), worker.node or "-", short_time(worker.end_time), worker.failure.message
