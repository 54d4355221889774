"""Prints a job's failures by cause, each with the end of one log."""

import itertools

from batchctl import units
from batchctl.cli.command_client import CommandClient
from batchctl.cli.display import formatting
from batchctl.cli.display.output import cut, printable, terminal_width
from batchctl.client.calls import has_ended
from batchctl.client.errors import NotFound
from batchctl.data import terminal
from batchctl.v1 import job_pb2
from batchctl.v1 import job_service_pb2 as pb

_ATTEMPTS_SEARCHED = 1000
_LINES = 5
_BYTES = 8192
_WIDEST_LINE = 300
_MARGIN = "  | "
_REMEDIES = {
    job_pb2.FAILURE_KIND_MEMORY_LIMIT: " --memory SIZE",
    job_pb2.FAILURE_KIND_TIMEOUT: " --timeout DURATION",
    job_pb2.FAILURE_KIND_STALLED: " --stall-timeout DURATION",
}


def print_failures(client: CommandClient, job: job_pb2.Job) -> None:
    groups = client.job(job.job_id).failures()
    for group in groups:
        index = group.task_indexes[0]
        lines = _last_lines(client, job.job_id, index)
        if job.tasks.total > 1:
            print(f"\n{printable(_heading(group))}")
            if given := formatting.task_input(client.task(job.job_id, index)):
                print(f"  the input of task {index}: {cut(printable(given), _WIDEST_LINE)}")
            if lines:
                print(f"  the end of `batchctl logs {job.job_id} --task {index}`:")
        elif lines:
            print(f"\nthe end of `batchctl logs {job.job_id}`:")
        for line in lines:
            print(cut(_MARGIN + line, terminal_width() or _WIDEST_LINE))
    if (others := job.tasks.failed - sum(group.task_count for group in groups)) > 0:
        print(f"\n{units.count(others, 'task')} failed for other reasons: `batchctl tasks {job.job_id} --state failed`")
    if job.retried_by:
        print(f"\njob {job.retried_by} retries it: `batchctl status {job.retried_by}`")
    elif has_ended(job) and not job.has_calls:
        remedies = "".join(sorted({_REMEDIES.get(group.failure.kind, "") for group in groups}))
        print(f"\n`batchctl retry {job.job_id}{remedies}` reruns the tasks that did not succeed.")


def print_retried(client: CommandClient, job: job_pb2.Job) -> None:
    """Prints the latest failed attempt of a job whose failures have all been retried so far."""
    attempts = itertools.islice(client.job(job.job_id).attempts(), _ATTEMPTS_SEARCHED)
    if failed := [attempt for attempt in attempts if attempt.HasField("failure")]:
        last = failed[-1]
        print(f"\nattempt {last.attempt} of task {last.task_index} failed: {printable(last.failure.message)}")


def _heading(group: job_pb2.FailureGroup) -> str:
    indexes = ", ".join(map(str, group.task_indexes)) + (", ..." if group.task_count > len(group.task_indexes) else "")
    subject = f"task {indexes}" if group.task_count == 1 else f"{group.task_count:,} tasks ({indexes})"
    return f"{subject} failed: {group.failure.message}{', with various errors' if group.mixed_errors else ''}"


def _last_lines(client: CommandClient, job_id: int, index: int) -> list[str]:
    """The end of a task's log. It reads by bytes and not by lines, since a progress bar's line can be gigabytes."""
    request = pb.ReadLogRequest(job_id=job_id, task_index=index, tail_lines=0)
    try:
        size = max((piece.offset for piece in client.read_log(request)), default=0)
    except NotFound as error:  # Retention has removed it, or it is missing.
        return [f"[{error.problem}]"]
    request.offset = max(size - _BYTES, 0)
    text = terminal.text_of(b"".join(piece.data for piece in client.read_log(request)))
    lines = map(str.rstrip, text.split("\n"))
    return [printable(line.expandtabs()) for line in lines if line][-_LINES:]
