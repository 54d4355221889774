"""A job as it is read from a file: its spec, the line of each field, and its links to the file's other jobs."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from batchctl.core.controllers import pipelines
from batchctl.core.controllers.pipelines import Link, Outline
from batchctl.errors import Invalid
from batchctl.jobfiles.nodes import PLACEHOLDER, BadFile, Node, Place
from batchctl.spec.spec import Condition, Dependency
from batchctl.v1.service_service_pb2 import ServiceSpec
from batchctl.v1.spec_pb2 import JobSpec

_LONGEST_FIELD = 1000
_OF_ONE_JOB = re.compile(r"(jobs|services)\[(\d+)\]\.?(?:spec\.)?(.*)", re.DOTALL)


class After(NamedTuple):
    """One entry of a file's `after`, as text."""

    job: str  # a name, or an id or `last` that may have a task, as in 12.3
    condition: str = "succeeded"  # It may have a delay, as in started+5m.

    @classmethod
    def of(cls, one: Dependency) -> "After":
        task = "" if one.task_index is None else f".{one.task_index}"
        delay = f"+{one.delay:.15g}s" if one.delay else ""
        return cls(f"{one.job_id}{task}", f"{one.condition}{delay}")

    @property
    def is_by_name(self) -> bool:
        return not re.fullmatch(r"(last|\d{1,18})(\.\d{1,9})?", self.job, re.ASCII)


@dataclass(frozen=True)
class GivenFlags:
    """The flags on which the meaning of a file depends."""

    env: Mapping[str, str] = field(default_factory=dict)
    secrets: Mapping[str, str] = field(default_factory=dict)
    gpus: float | None = None
    gang: int | None = None


@dataclass
class FileJob:
    """One job or service of a file. The reader of each format fills it in."""

    place: Place
    spec: JobSpec = field(default_factory=JobSpec)
    after: list[After] = field(default_factory=list)  # jobs outside the file, which a server must resolve
    follows: list[After] = field(default_factory=list)  # jobs of the same pipeline
    # What the client expands at submission, by the names of its options.
    options: dict[str, Any] = field(default_factory=dict)
    secret_names: list[str] = field(default_factory=list)  # their values are in the submitter's environment
    origins: dict[str, Place] = field(default_factory=dict)  # by field of the spec, such as `steps[2].env`
    ignored: list[Place] = field(default_factory=list)  # the keys that only describe a cloud
    warnings: list[str] = field(default_factory=list)
    service: ServiceSpec | None = None  # Set if it is a service. `spec` then has its name and its replica.

    def record_origin(self, name: str, node: Node) -> Node:
        """Notes that the spec's field `name` comes from `node`."""
        self.origins[name] = node.place
        return node

    def forget_origin(self, name: str) -> None:
        """Call it when a flag overrides the field, so that no error about that points into the file."""
        self.origins = {path: place for path, place in self.origins.items() if name not in (path, path.split("[")[0])}

    def ignore(self, *nodes: Node | None) -> None:
        self.ignored += [node.place for node in nodes if node]

    def warn(self, node: Node, text: str) -> None:
        self.warnings.append(f"{node.place}: {text}")

    def literal(self, node: Node) -> str:
        """For text that no shell expands. Warns if it holds a placeholder."""
        if match := PLACEHOLDER.search(node.text()):
            self.warn(node, f"{match[0]} looks like a placeholder that was never filled in.")
        return node.text()

    def origin_of(self, name: str) -> Place | None:
        """The place of a field as the server names it, or else of the nearest field that contains it."""
        ends = [match.start() for match in re.finditer(r"[.\[]|\Z", name[:_LONGEST_FIELD])]
        return next((self.origins[name[:end]] for end in reversed(ends) if name[:end] in self.origins), None)


def warnings_of(jobs: list[FileJob]) -> list[str]:
    """One warning that lists all ignored keys, and then the others."""
    ignored = sorted((place for job in jobs for place in job.ignored), key=lambda place: place.line)
    warnings = [warning for job in jobs for warning in job.warnings]
    if not ignored:
        return warnings
    lead = f"{ignored[0].file}: " if ignored[0].file else ""
    names = ", ".join(dict.fromkeys(place.path for place in ignored))
    return [f"{lead}ignored, as they only describe a cloud: {names}", *warnings]


def link(jobs: list[FileJob]) -> None:
    """Moves each name in a job's `after` to its `follows`, and checks that the jobs form a pipeline.

    Every name must be that of a job in the file, so that a misspelt one does not find an old job on the server.
    """
    jobs = _without_services(jobs)
    if not jobs:
        return
    names = {job.spec.name for job in jobs}
    for job in jobs:
        outside = [after for after in job.after if after.job not in names and not after.is_by_name]
        job.follows += [after for after in job.after if after not in outside]
        job.after = outside
        if any("+" in after.condition for after in job.follows):
            problem = "a delay is only for a job outside the file. Put a `sleep` at the start of this one."
            raise BadFile(job.origin_of("after") or job.place, problem)
    outlines = [Outline(job.spec.name, [Link(name, Condition(how)) for name, how in job.follows]) for job in jobs]
    try:
        pipelines.memberships(outlines)
    except Invalid as error:
        job, field = job_and_field(jobs, error.field)
        raise BadFile(job.origin_of(field) or job.place, error.problem) from None


def job_and_field(jobs: list[FileJob], path: str) -> tuple[FileJob, str]:
    """Splits a field such as `jobs[2].spec.env` into that job and the rest. Any other field is the first job's."""
    match = _OF_ONE_JOB.fullmatch(path)
    if not match:
        return jobs[0], path
    return [job for job in jobs if bool(job.service) == (match[1] == "services")][int(match[2])], match[3]


def _without_services(documents: list[FileJob]) -> list[FileJob]:
    """Returns only the jobs. A service starts with the first job that needs it, so those jobs get its `after`."""
    jobs = [job for job in documents if not job.service]
    for service in (job for job in documents if job.service):
        name = service.spec.name
        after = service.after + service.follows
        users = [job for job in jobs if name in job.spec.needs]
        if after and not users:
            problem = "no job needs this service, so it starts at once. Name it in a job's `needs`, or remove `after`."
            raise BadFile(service.origin_of("after") or service.place, problem)
        service.after, service.follows = [], []
        for job in users:
            job.after += after
        if any(job.spec.name == name for job in jobs):
            continue
        for job in jobs:
            if any(other.job == name for other in job.after + job.follows):
                problem = f"{name} is a service, which ends only with the pipeline. Write `needs: [{name}]` instead."
                raise BadFile(job.origin_of("after") or job.place, problem)
    return jobs
