"""The `limit` commands, for the limits on each user."""

from collections.abc import Callable
from typing import Annotated, Any

import click

from batchctl import units
from batchctl.cli.arguments import parsing
from batchctl.cli.arguments.parsing import Json, count_option, duration_option
from batchctl.cli.arguments.signatures import Argument, Option
from batchctl.cli.command_client import CommandClient
from batchctl.cli.display.output import print_json, print_listing, print_table, report, seconds_of
from batchctl.v1 import limit_service_pb2 as pb

User = Annotated[str | None, Argument("USER", help="A user, as `batchctl ls` names them.")]
Default = Annotated[
    bool, Option("--default", help="The default limit, which applies where a user has none of their own.")
]
_HEADS = ("USER", "CPUS", "GPUS", "MEMORY", "QUEUED", "PRIORITY", "TIMEOUT")


def set_limit(
    user: User = None,
    default: Default = False,
    cpus: Annotated[
        float | None, Option("--cpus", parser=parsing.cpus, metavar="N", help="The most CPUs in use at once.")
    ] = None,
    gpus: Annotated[
        float | None, Option("--gpus", parser=parsing.gpus, metavar="N", help="The most GPUs in use at once.")
    ] = None,
    memory: Annotated[
        int | None, Option("--memory", parser=parsing.size, metavar="SIZE", help="The most memory in use at once.")
    ] = None,
    queued: Annotated[
        int | None, count_option("--queued", "The most jobs that wait to start. More are refused.")
    ] = None,
    priority: Annotated[
        int | None, Option("--priority", parser=parsing.count, metavar="MAX", help="The highest priority of a job.")
    ] = None,
    timeout: Annotated[float | None, duration_option("--timeout", "The longest that one attempt may run.")] = None,
    as_json: Json = False,
) -> None:
    """Set a user's limit. Options that you leave out keep their values."""
    _check_one_of(user, default)
    with CommandClient() as client:
        now = client.set_limit(
            user, cpus=cpus, gpus=gpus, memory=memory, queued=queued, priority=priority, timeout=timeout
        )
    if as_json:
        print_json(pb.SetLimitResponse(limit=now))
    else:
        print_table([_HEADS, _row(now)], fit=False)


def ls(as_json: Json = False) -> None:
    """List the limits, and how much of each is in use."""
    with CommandClient() as client:
        limits = client.limits()
    hint = "no limits yet. Try: batchctl limit set --default --cpus 4"
    print_listing(pb.ListLimitsResponse(limits=limits), as_json, _HEADS, map(_row, limits), if_empty=hint, fit=False)


def rm(user: User = None, default: Default = False, as_json: Json = False) -> None:
    """Remove a user's own limit, or the default."""
    _check_one_of(user, default)
    with CommandClient() as client:
        client.delete_limit(user)
    which = "the default limit" if default else f"the limit of {user}"
    report(pb.DeleteLimitResponse(), as_json, f"removed {which}")


def _check_one_of(user: str | None, default: bool) -> None:
    if (user is None) != default:
        raise click.UsageError("give either a USER or --default.")


def _row(one: pb.UserLimit) -> tuple[str, ...]:
    limit = one.limit

    def use_of(name: str, used: float, spell: Callable[[Any], str] = units.number) -> str:
        if not limit.HasField(name):  # type: ignore[arg-type]
            return "-"
        most = spell(getattr(limit, name))
        return f"{spell(used) if used else 0} of {most}" if one.user else most

    return (
        one.user or "(default)",
        use_of("cpus", one.used.cpus),
        use_of("gpus", one.used.gpus),
        use_of("memory", one.used.memory, units.size),
        use_of("queued", one.queued),
        str(limit.priority) if limit.HasField("priority") else "-",
        units.duration(seconds_of(limit.timeout)) if limit.HasField("timeout") else "-",
    )
