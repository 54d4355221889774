"""`wait`."""

import itertools
import time
from collections import deque
from collections.abc import Iterable
from typing import Annotated

import typer
from typer import Option

from batchctl.cli import exit_codes, parsing, words
from batchctl.cli.complaints import complain
from batchctl.cli.connecting import CommandClient
from batchctl.cli.output import say
from batchctl.cli.progress import Progress
from batchctl.cli.selecting import All, Ids, Labels, Name, Selection, States
from batchctl.client.calls import has_ended
from batchctl.client.errors import NotFound, Unavailable
from batchctl.v1.job_pb2 import Job

_OTHERS_PER_LOOK = 16


def wait(
    ids: Ids = None,
    timeout: Annotated[
        float | None, Option("--timeout", parser=parsing.duration, metavar="D", help="Give up after this long.")
    ] = None,
    every: All = False,
    name: Name = None,
    labels: Labels = None,
    states: States = None,
) -> None:
    """Wait until jobs have ended.

    Exits with 0 if all succeeded, or with the first that applies of 102 (unknown), 101 (not finished),
    100 (failed) and 103 (cancelled).
    """
    selection = Selection.of(ids, every, name, labels, states)
    with CommandClient() as client:
        client.attach()
        until = None if timeout is None else time.monotonic() + timeout
        try:
            job_ids = selection.resolve(client)
            if not job_ids and (ids or name or labels):  # A state that no job is in is no mistake.
                raise NotFound("no job matches. `batchctl ls` lists them.")
            code = wait_and_report(client, job_ids, until)
        except NotFound as error:
            complain(error)
            code = exit_codes.UNKNOWN
        except Unavailable:
            if until is None or time.monotonic() < until:
                raise
            say("it is not known whether the jobs have ended: the server was away when the time ran out")
            code = exit_codes.NOT_FINISHED
    raise typer.Exit(code)


def wait_and_report(client: CommandClient, job_ids: Iterable[int], until: float | None = None) -> int:
    """Returns the exit code of `wait`."""
    # All are looked at first: a mistyped id must not show only after hours of waiting for others.
    jobs = {job_id: client.poll(job_id, 0, until) for job_id in job_ids}
    _watch(client, jobs, until)
    for job in jobs.values():
        if exit_codes.of_job(job) or job.tasks.total > 1:
            say(words.situation_of(job))
        if len(jobs) == 1 and job.tasks.total > 1 and has_ended(job):
            say(words.next_step(job))
    return exit_codes.worst({exit_codes.of_job(job) for job in jobs.values()})


def _watch(client: CommandClient, jobs: dict[int, Job], until: float | None) -> None:
    """Keeps `jobs` up to date until all have ended, or until `until`."""
    unfinished = deque(job_id for job_id, job in jobs.items() if not has_ended(job))
    in_turn = itertools.cycle(list(unfinished))
    next_look_at = 0.0
    with Progress() as progress:
        while unfinished and (until is None or time.monotonic() < until):
            first = unfinished[0]
            if not has_ended(jobs[first]):
                jobs[first] = client.poll(first, progress.pause, until)
            if has_ended(jobs[first]):
                unfinished.popleft()
            if time.monotonic() >= next_look_at:
                others = (job_id for job_id in itertools.islice(in_turn, len(jobs)) if not has_ended(jobs[job_id]))
                for job_id in set(itertools.islice(others, _OTHERS_PER_LOOK)) - {first}:
                    jobs[job_id] = client.poll(job_id, 0, until)
                progress.show(jobs.values())
                next_look_at = time.monotonic() + progress.pause / 2
    for job_id in unfinished:
        jobs[job_id] = client.poll(job_id, 0, until)
