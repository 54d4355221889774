"""Adds services to the state and removes them, for users' requests and for controllers. It checks nothing."""

from collections.abc import Sequence

from msgspec.structs import replace

from batchctl.core.inputs import needed_services
from batchctl.core.inputs.job_end import stop_job
from batchctl.core.inputs.submit import add_replicated
from batchctl.core.model.declared import NewService, Revision, Service
from batchctl.core.model.events import ServiceEvent, ServiceEventType
from batchctl.core.model.records import JobKind
from batchctl.core.state.services import qualified
from batchctl.core.state.state import State
from batchctl.spec import limits
from batchctl.spec.spec import Policy, Submission


def add_to_pipeline(
    state: State, services: Sequence[NewService], jobs: Sequence[Policy], pipeline_id: int, now: float
) -> None:
    """A service that jobs need starts with the first of them, since it may serve what an earlier job makes."""
    everything = [new.footprint for new in services]
    # A job that does not fit beside all of them would wait for them, and they for the pipeline's end.
    is_crowded = not all(
        needed_services.fits_beside(state, everything[0].user, job, everything) for job in jobs if everything
    )
    for rules, submission in services:
        is_needed = any(rules.name in job.needs for job in jobs)
        new = NewService(replace(rules, idle_timeout=0.0) if is_needed and is_crowded else rules, submission)
        add(state, new, now, pipeline_id, is_asleep=is_needed)


def add(state: State, new: NewService, now: float, pipeline_id: int | None = None, is_asleep: bool = False) -> None:
    (rules, submission), name = new, qualified(new.rules.name, pipeline_id)
    ended = [live.record for live in state.services if live.record.ended_at]
    if len(ended) >= limits.SERVICES:
        remove(state, min(ended, key=lambda service: service.ended_at or 0).name, now)
    revision = new_revision(state, name, 1, submission, now)
    service = Service(name, submission.user, submission.os_user, now, rules.replicas, rules.idle_timeout, revision)
    state.put_declared(replace(service, pipeline_id=pipeline_id, is_asleep=is_asleep))
    event = ServiceEvent(ServiceEventType.CREATED, now, revision.job_id, "created", None, name, service.user, state.by)
    state.decision.events.append(event)


def new_revision(state: State, name: str, number: int, submission: Submission, now: float) -> Revision:
    assert submission.spec.probe
    return Revision(number, add_replicated(state, JobKind.SERVICE, name, submission, now), submission.spec.probe.port)


def remove(state: State, name: str, now: float) -> None:
    for revision in state.services.remove(name).revisions:
        stop_job(state, state.live[revision.job_id], None, now)
    state.decision.services[name] = None
