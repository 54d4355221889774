"""Puts attempts in slots. For tasks that have proved short it puts in several, so that no slot waits for a commit.

A lease is a tenth of a second of work. It is not renewed while a job that is ahead wants the room, and it is
recalled for one of higher priority, or if the total of a named resource is lowered below what is held.
"""

from msgspec.structs import replace

from batchctl.core.decision import Recall
from batchctl.core.events import TaskEventType
from batchctl.core.live import UNKNOWN_PACE, LiveJob
from batchctl.core.records import Attempt, Job, Slot
from batchctl.core.reports import Placed
from batchctl.core.scheduling.room import amounts
from batchctl.core.state import State
from batchctl.core.transitions import TaskState

_SECONDS = 0.1
# After a reboot, a leased attempt cannot be proved unstarted. So this many a slot can be lost then.
_MOST_ATTEMPTS = 64
_MOST_ATTEMPTS_FOR_A_WORKER = 256  # It would be through 64 before the next commit.
# Over all slots. Too low makes slots wait for commits; too high makes one commit of a large cluster take seconds.
_MOST_ATTEMPTS_IN_ALL = 8192
_WEIGHT_OF_THE_LATEST = 0.25


def extend(state: State, live: LiveJob, slot: Slot, now: float) -> bool:
    """Puts the job's next attempt at the end of the slot. Returns whether it had one."""
    if attempt := live.next_attempt():
        attempt = replace(attempt, state=TaskState.ASSIGNED, slot=slot, assigned_at=now)
        state.put_attempt(attempt)
        state.tell_task(TaskEventType.START, attempt, now)
        state.decision.starts.setdefault(live.job.id, []).append(attempt)
    return attempt is not None


def move(state: State, live: LiveJob, attempt: Attempt, report: Placed) -> None:
    """Moves the attempt's slot, with all that is in it, to where the engine has put it."""
    if (old := attempt.slot) and (new := Slot(old.number, report.node, report.gpus)) != old:
        lease = live.leases[old]
        for index in list(lease.tasks):
            state.put_attempt(replace(live.on_nodes[index], slot=new))
        live.leases[new].is_sealed = lease.is_sealed


def note_duration(state: State, live: LiveJob, seconds: float) -> None:
    live.pace += _WEIGHT_OF_THE_LATEST * (max(seconds, 0) - live.pace)
    policy = live.job.policy
    # With either of these, how one task ends decides whether the next may start.
    if live.pace <= _SECONDS / 2 and not policy.in_order and not policy.max_failures:
        state.quick_jobs[live.job.id] = live
    else:
        state.quick_jobs.pop(live.job.id, None)


def note_returned(state: State, live: LiveJob, slot: Slot) -> None:
    """A node gives attempts back unasked when the one before them is not short after all."""
    if not live.leases[slot].is_sealed:
        live.leases[slot].is_sealed = True
        live.pace = UNKNOWN_PACE
        state.quick_jobs.pop(live.job.id, None)


def review(state: State, now: float) -> None:
    """Renews or recalls every lease."""
    share = _MOST_ATTEMPTS_IN_ALL // (sum(len(live.leases) for live in state.quick_jobs.values()) or 1)
    for live in state.quick_jobs.values():
        job = live.job
        rivals = _rivals_of(state, job)
        is_overdrawn = any(state.ledger.room.named[name] < 0 for name, _ in job.policy.shape.named)
        if is_overdrawn or any(other.policy.priority > job.policy.priority for other in rivals):
            recall(state, live)
        elif share > 1 and not rivals and live.may_start_tasks and len(live.leases) <= job.policy.most_slots:
            _renew(state, live, share, now)


def recall(state: State, live: LiveJob) -> None:
    """Asks for every attempt back that waits behind another in its slot."""
    for lease in live.leases.values():
        if not lease.is_sealed:
            lease.is_sealed = True
            state.decision.orders += [Recall(live.on_nodes[index].id) for index in list(lease.tasks)[:0:-1]]


def _rivals_of(state: State, job: Job) -> list[Job]:
    """The jobs that are ahead, and wait for what it holds."""
    if not job.policy.pool:
        return [other for other in state.blocked_before(job) if _lacks_what_it_holds(state, other, job)]
    first = state.queue_of(job.policy.pool).first()
    return [state.live[first].job] if first is not None and first != job.id else []


def _lacks_what_it_holds(state: State, other: Job, job: Job) -> bool:
    needed, ledger, shape = amounts(job.policy.shape), state.ledger, other.policy.shape
    if other.policy.is_gang:  # A node can have room for one of its tasks, and lack it for the next.
        return True
    return any(resource in needed for node in ledger.able_nodes(shape) for resource in ledger.room.lacking(node, shape))


def _renew(state: State, live: LiveJob, share: int, now: float) -> None:
    most = min(_MOST_ATTEMPTS_FOR_A_WORKER if live.job.policy.pool else _MOST_ATTEMPTS, share)
    length = int(_SECONDS / max(live.pace, _SECONDS / most))
    for slot, lease in live.leases.items():
        while not lease.is_sealed and len(lease.tasks) < length:
            if not extend(state, live, slot, now):
                return
