"""Works out which jobs a command is about: by id, range, `last`, or selectors."""

import re
from dataclasses import dataclass
from typing import Annotated

import typer

from batchctl.cli import parsing
from batchctl.client import jobs
from batchctl.client.connection import Connection
from batchctl.client.errors import NotFound
from batchctl.ostext import to_wire
from batchctl.v1 import job_pb2
from batchctl.v1.job_service_pb2 import JobFilter

_ID_OR_RANGE = re.compile(r"(\d{1,18})(?:-(\d{1,18}))?", re.ASCII)
_STATES = {name.removeprefix("JOB_STATE_").lower(): value for name, value in job_pb2.JobState.items() if value}

OneId = Annotated[str, typer.Argument(metavar="ID", help="A job's id, or `last`.")]
Ids = Annotated[list[str] | None, typer.Argument(metavar="ID...", help="Ids, ranges such as 3-7, or `last`.")]
All = Annotated[bool, typer.Option("--all", help="Every job.")]
Name = Annotated[str | None, typer.Option("--name", metavar="GLOB", help="Jobs whose name matches.")]
Labels = Annotated[list[str] | None, typer.Option("--label", metavar="K=V", help="Jobs with this label.")]
States = Annotated[list[str] | None, typer.Option("--state", metavar="STATE", help="Jobs in this state.")]


def job_filter(name: str | None, labels: list[str] | None, states: list[str] | None) -> JobFilter:
    wanted = JobFilter(name=to_wire(name or ""), labels=parsing.pairs("--label", labels))
    if name == "":
        raise typer.BadParameter("the pattern is empty. Use '*' for every name.", param_hint="--name")
    for state in (state for listed in states or () for state in listed.lower().split(",")):
        if state not in _STATES:
            raise typer.BadParameter(
                f"{parsing.quoted(state)} is not one of {', '.join(_STATES)}.", param_hint="--state"
            )
        wanted.states.append(_STATES[state])
    return wanted


@dataclass(frozen=True)
class Selection:
    """Ids name jobs, which must exist. Ranges and selectors pick from those that do, and selectors narrow."""

    ids: list[str]
    wanted: JobFilter

    @classmethod
    def of(
        cls, ids: list[str] | None, every: bool, name: str | None, labels: list[str] | None, states: list[str] | None
    ) -> "Selection":
        wanted = job_filter(name, labels, states)
        if not ids and not every and not wanted.ByteSize():
            raise typer.BadParameter("name the jobs by ID, or with --all, --name, --label or --state.")
        for text in ids or ():
            if text != "last":
                _bounds(text)
        return cls(ids or [], wanted)

    def resolve(self, connection: Connection) -> list[int]:
        if not self.ids:
            return self._matching(connection, None, None)
        found = []
        for text in self.ids:
            low, high = (one_id(connection, text),) * 2 if text == "last" else _bounds(text)
            is_named = "-" not in text and not self.wanted.ByteSize()
            found += [low] if is_named else self._matching(connection, low, high)
        return list(dict.fromkeys(found))

    def _matching(self, connection: Connection, low: int | None, high: int | None) -> list[int]:
        wanted = JobFilter(min_job_id=low, max_job_id=high)
        wanted.MergeFrom(self.wanted)
        return sorted(job.job_id for page in jobs.pages(connection, wanted) for job in page.jobs)


def one_id(connection: Connection, text: str) -> int:
    if text == "last":
        for job in next(jobs.pages(connection, JobFilter(), limit=1)).jobs:
            return job.job_id
        raise NotFound("there is no job yet, so none is the last. Start one with `batchctl submit`.")
    if "-" in text or not _ID_OR_RANGE.fullmatch(text):
        raise typer.BadParameter(f"{parsing.quoted(text)} is not a job's id or `last`.", param_hint="ID")
    return int(text)


def _bounds(text: str) -> tuple[int, int]:
    match = _ID_OR_RANGE.fullmatch(text)
    if match is None or int(match[1]) > int(match[2] or match[1]):
        problem = f"{parsing.quoted(text)} is not a job's id, a rising range such as 3-7, or `last`."
        raise typer.BadParameter(problem, param_hint="ID")
    return int(match[1]), int(match[2] or match[1])
