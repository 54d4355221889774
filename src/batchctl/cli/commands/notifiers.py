"""The `notifier` commands."""

import os
import sys
from typing import Annotated

from batchctl.cli.arguments.parsing import Json, split_at_commas
from batchctl.cli.arguments.signatures import Argument, Option
from batchctl.cli.command_client import CommandClient
from batchctl.cli.display import formatting
from batchctl.cli.display.output import print_json, print_listing, report, say, short_time
from batchctl.spec.fields import short_names
from batchctl.v1 import notifier_service_pb2 as pb

NotifierName = Annotated[str, Argument("NAME", help="The name that jobs give to --notify.")]
_HEADS = ("NAME", "STATE", "USER", "TARGET", "ON", "JOBS", "PENDING", "DELIVERED", "LAST", "ERROR")


def create(
    name: NotifierName,
    url: Annotated[
        str,
        Argument(
            "URL", help="An http(s) URL for a webhook, or an Apprise URL. - reads it from stdin, hidden from `ps`."
        ),
    ],
    on: Annotated[
        list[str] | None,
        Option(
            "--on",
            metavar="EVENT",
            help="What to report: succeeded,failed,cancelled,started. Default: all but started.",
        ),
    ] = None,
    all_jobs: Annotated[bool, Option("--all-jobs", help="Report every job, with or without --notify.")] = False,
    as_json: Json = False,
) -> None:
    """Create a notifier. For an http(s) URL, print the secret that signs its notices."""
    if url == "-":
        url = os.fsdecode(sys.stdin.buffer.readline(2**16)).strip()
    with CommandClient() as client:
        reply = client.create_notifier(name, url, on=split_at_commas(on), all_jobs=all_jobs)
    if as_json:
        print_json(reply)
    elif reply.secret:
        print(reply.secret)
    shown_once = " Its signing secret is not shown again." if reply.secret else ""
    say(f"made the notifier {name}.{shown_once} Try it: batchctl notifier test {name}")


def ls(as_json: Json = False) -> None:
    """List the notifiers, with their pending and delivered notices."""
    with CommandClient() as client:
        notifiers = client.notifiers()
    hint = "no notifiers yet. Try: batchctl notifier create NAME URL"
    print_listing(pb.ListNotifiersResponse(notifiers=notifiers), as_json, _HEADS, map(_row, notifiers), if_empty=hint)


def test(name: NotifierName, as_json: Json = False) -> None:  # noqa: PT028
    """Send one notice now, and fail if it is not delivered."""
    with CommandClient() as client:
        client.test_notifier(name)
    report(pb.TestNotifierResponse(), as_json, f"{name} delivered a notice")


def rm(name: NotifierName, as_json: Json = False) -> None:
    """Remove a notifier, with the notices that it has not delivered."""
    with CommandClient() as client:
        client.delete_notifier(name)
    report(pb.DeleteNotifierResponse(), as_json, f"removed {name}")


def _row(notifier: pb.Notifier) -> list[str]:
    row = [notifier.name, formatting.enum_name(notifier), notifier.user]
    if not notifier.target:  # It is another user's.
        return row + [""] * (len(_HEADS) - len(row))
    return [
        *row,
        notifier.target,
        ",".join(short_names(pb.NoticeType.DESCRIPTOR).get(kind, str(kind)).lower() for kind in notifier.on),
        "all" if notifier.all_jobs else "named",
        f"{notifier.pending:,}",
        f"{notifier.delivered:,}",
        short_time(notifier.last_delivery_time) if notifier.delivered else "",
        notifier.last_error,
    ]
