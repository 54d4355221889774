"""The commands that show the use of resources: `usage` and `top`."""

import shutil
import sys
import time
from collections.abc import Sequence
from typing import Annotated

import click

from batchctl import units
from batchctl.cli.arguments.parsing import Json
from batchctl.cli.arguments.signatures import Option
from batchctl.cli.command_client import CommandClient
from batchctl.cli.display import formatting
from batchctl.cli.display.output import (
    is_terminal,
    print_csv,
    print_json,
    print_listing,
    print_table,
    printable,
    say,
    seconds_of,
)
from batchctl.v1.usage_service_pb2 import Load, ReadLoadsResponse, ReadUsageResponse, Usage

_HEADS = ("JOBS", "CPU HOURS", "USED", "GPU HOURS", "USED", "PEAK MEMORY", "PEAK GPU MEMORY", "MEAN WAIT")
_LOAD_HEADS = ("JOB", "TASK", "USER", "NODE", "CPUS", "MEMORY", "GPU IDS", "GPU BUSY", "GPU MEMORY", "TIME", "NAME")
_FIGURES = [field.name for field in Usage.DESCRIPTOR.fields if field.name not in ("key", "wait_time")]
_PAUSE = 1.5  # A measurement takes half a second more.


def usage(
    since: Annotated[
        str, Option("--since", metavar="WHEN", help="The start of the period: 30d (ago), or 2030-01-31.")
    ] = "30d",
    until: Annotated[
        str | None, Option("--until", metavar="WHEN", help="Its end, in the same forms. Default: now.")
    ] = None,
    by: Annotated[str, Option("--by", metavar="user|name|label:KEY", help="Group by this.")] = "user",
    as_csv: Annotated[bool, Option("--csv", help="Print CSV, with bytes and seconds.")] = False,
    as_json: Json = False,
) -> None:
    """Sum the CPU and GPU hours that jobs were granted and used."""
    if as_csv and as_json:
        raise click.UsageError("give only one of --csv and --json.")
    with CommandClient() as client:
        groups = client.usage(since=since, until=until, by=by)
    if as_csv:
        print_csv([(printable(by), *_FIGURES, "wait_seconds"), *map(_csv_row, groups)])
        return
    header = (by.removeprefix("label:").upper(), *_HEADS)
    hint = "no job ran in that time. Try an earlier --since."
    print_listing(ReadUsageResponse(groups=groups), as_json, header, map(_usage_row, groups), if_empty=hint, fit=False)


def top(
    once: Annotated[bool, Option("--once", help="Print once and exit. Implied if stdout is not a terminal.")] = False,
    as_json: Json = False,
) -> None:
    """Show the CPU, memory and GPU use of running tasks, live."""
    with CommandClient() as client:
        if as_json:
            print_json(ReadLoadsResponse(loads=client.top()))
        elif once or not is_terminal(sys.stdout):
            _print_loads(client.top())
        else:
            client.connect_to_watch()
            while True:
                loads = client.top()
                height = max(shutil.get_terminal_size().lines - 4, 1)
                click.clear()
                print(f"{time.strftime('%H:%M:%S')}  {units.count(len(loads), 'task')} running. Ctrl-C ends this.\n")
                if loads:
                    _print_loads(loads[:height])
                time.sleep(_PAUSE)


def _usage_row(group: Usage) -> tuple[str, ...]:
    return (
        group.key or "-",
        f"{group.jobs:,}",
        *map(units.hours, (group.cpu_hours_granted, group.cpu_hours_used)),
        *map(units.hours, (group.gpu_hours_granted, group.gpu_hours_used)),
        *(units.size(peak) if peak else "-" for peak in (group.peak_memory, group.peak_gpu_memory)),
        formatting.elapsed(seconds_of(group.wait_time) / group.jobs) if group.jobs else "-",
    )


def _csv_row(group: Usage) -> tuple[str, ...]:
    figures = [*(getattr(group, name) for name in _FIGURES), seconds_of(group.wait_time)]
    return printable(group.key), *(f"{one:.9f}".rstrip("0").rstrip(".") for one in figures)


def _print_loads(loads: Sequence[Load]) -> None:
    if loads:
        print_table([_LOAD_HEADS, *map(_load_row, loads)])
    else:
        say("no task is running.")


def _load_row(load: Load) -> tuple[str, ...]:
    granted = load.granted
    cpus = f"{load.cpus:.2f}" if load.HasField("cpus") else "-"
    memory = units.size(load.memory) if load.HasField("memory") else "-"
    return (
        str(load.job_id or "-"),
        str(load.task_index),
        load.user,
        load.node,
        f"{cpus} of {granted.cpus:g}",
        f"{memory} of {units.size(granted.memory)}" if granted.memory else memory,
        ",".join(load.gpu_ids) or "-",
        f"{load.gpu_utilization:.0%}" if load.HasField("gpu_utilization") else "-",
        units.size(load.gpu_memory) if load.HasField("gpu_memory") else "-",
        formatting.elapsed(time.time() - seconds_of(load.start_time)) if load.HasField("start_time") else "-",
        load.name or "-",
    )
