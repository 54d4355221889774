"""Jobs that have no OS user, on a server that runs jobs as their submitters.

They were submitted while the server ran everything as its own user, and that user is now root. So they wait until an
administrator names an OS user for them.
"""

from typing import NamedTuple

from msgspec.structs import replace

from batchctl.core.inputs.job_end import stop_job
from batchctl.core.model.declared import Schedule, Service
from batchctl.core.model.events import JobEventType
from batchctl.core.model.records import Failure, FailureKind, StopReason
from batchctl.core.state.state import State


class Assigned(NamedTuple):
    jobs: int  # how many were given the OS user, counting pools, services and schedules
    running: list[str]  # the titles of those that were left out, because their tasks already run as root
    has_token: bool = False


def on_require_os_users(state: State, now: float) -> None:
    """Stops the replicas that have no OS user, as they would otherwise run as root for ever."""
    for live in state.live.values():
        if live.lacks_os_user and live.job.replicas is not None:
            for attempt in [attempt for attempt in live.on_nodes.values() if attempt.stopped_at is None]:
                state.stop_attempt(replace(attempt, stopped_at=now), StopReason.RETIRED)


def on_assign(state: State, user: str, os_user: str, now: float) -> Assigned:
    """Gives the user's jobs, pools, services and schedules their OS user.

    A job with tasks on nodes is left out, or root would go on writing logs in a directory that the user can change.
    """
    found = [live for live in state.live.values() if live.job.user == user and live.job.os_user is None]
    # By title, since a service has a job for each revision.
    running = {live.job.title for live in found if live.on_nodes or live.prefetched}
    idle = [live for live in found if live.job.title not in running]
    for live in idle:
        live.lacks_os_user = False
        state.put_job(replace(live.job, os_user=os_user))
        state.emit_job_event(JobEventType.UPDATED, live.job, now, f"now runs as the OS user {os_user}")
    assigned = {live.job.title for live in idle}
    records: list[Schedule | Service] = [*state.declared(Schedule).values(), *state.declared(Service).values()]
    for record in records:
        if record.user == user and record.os_user is None and record.title not in running:
            state.put_declared(replace(record, os_user=os_user))
            assigned.add(record.title)
    _fail_jobs_in_pools_of_others(state, now)
    return Assigned(len(assigned), sorted(running))


def _fail_jobs_in_pools_of_others(state: State, now: float) -> None:
    """Users could share a pool while all ran as one OS user. Now its workers would see another user's secrets."""
    for live in [live for live in state.live.values() if live.job.policy.pool and not live.job.is_stopping]:
        workers = state.live[state.pools[live.job.policy.pool].job_id].job
        if live.job.os_user and workers.os_user not in (None, live.job.os_user):
            problem = f"{workers.title} now runs as the OS user {workers.os_user}, and takes only their jobs"
            stop_job(state, live, Failure(FailureKind.UNSCHEDULABLE, problem), now)
