"""`events`."""

from typing import Annotated

from batchctl.cli.arguments import completion
from batchctl.cli.arguments.selection import one_id
from batchctl.cli.arguments.signatures import Argument, Option
from batchctl.cli.command_client import CommandClient
from batchctl.cli.display import words
from batchctl.cli.display.output import local_time, print_json, printable
from batchctl.v1 import event_pb2, job_pb2
from batchctl.v1 import job_service_pb2 as pb


def events(
    job: Annotated[
        str | None,
        Argument("ID", help="A job's id, or `last`. Default: all jobs.", choices=completion.job_ids),
    ] = None,
    follow: Annotated[bool, Option("--follow", "-f", help="Go on printing new ones.")] = False,
    as_json: Annotated[bool, Option("--json", help="Print each as one line of JSON.")] = False,
) -> None:
    """Print the history of one job, or of all."""
    with CommandClient() as client:
        found = client.events(follow=follow) if job is None else client.job(one_id(client, job)).events(follow=follow)
        for event in found:
            if as_json:
                print_json(pb.WatchEventsResponse(event=event), one_line=True)
            else:
                print(_event_line(event), flush=follow)


def _event_line(event: event_pb2.Event) -> str:
    if event.HasField("task"):
        subject = f"job {event.job_id} task {event.task_index}"
        kind = words.enum_name(event_pb2.TaskEventType.DESCRIPTOR, event.task.type)
        state = words.task_state(event.task_state)
    elif event.HasField("pool"):
        subject, state = f"pool {event.pool_name}", ""
        kind = words.enum_name(event_pb2.WarmupEventType.DESCRIPTOR, event.pool.type)
    else:
        subject = f"job {event.job_id}"
        kind = words.enum_name(event_pb2.JobEventType.DESCRIPTOR, event.job.type)
        state = words.enum_name(job_pb2.JobState.DESCRIPTOR, event.job_state)
    when = local_time(event.time, "milliseconds")
    message = printable(event.task.message or event.job.message or event.pool_message)
    return f"{event.sequence:>6}  {when}  {subject:<18}  {kind:<14}  {state:<10}  {message}".rstrip()
