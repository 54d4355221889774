"""Administrators' changes to users' limits and to the totals of named resources, and how much of a limit is in use.

`state.limits` enforces the limits.
"""

from msgspec import Struct
from msgspec.structs import replace

from batchctl.core.inputs.jobs import change_policy
from batchctl.core.model.declared import Limit
from batchctl.core.model.events import JobEventType
from batchctl.core.state.capacity import CPUS, GPUS, MEMORY
from batchctl.core.state.limits import DEFAULT, overridden
from batchctl.core.state.queue import WakeCause
from batchctl.core.state.state import State
from batchctl.errors import NotFound, WrongState, quoted
from batchctl.spec.spec import Shape


class LimitView(Struct, frozen=True):
    user: str
    limit: Limit  # with the default's value in each field that the user's own limit leaves out
    is_declared: bool  # False for a user who is listed only because they have jobs
    held: Shape
    queued: int


def view_of(state: State, user: str) -> LimitView:
    ledger, limits = state.ledger, state.limits
    held = Shape(ledger.held_by(user, CPUS), ledger.held_by(user, MEMORY), ledger.held_by(user, GPUS))
    return LimitView(user, limits.for_user(user), user in limits.declared, held, state.index.queued[user])


def views(state: State) -> list[LimitView]:
    """The declared limits, and the users with jobs to whom the default applies."""
    users = set(state.limits.declared)
    if DEFAULT in users:
        users.update(state.ledger.users)
        users.update(user for user, queued in state.index.queued.items() if queued)
    return [view_of(state, user) for user in sorted(users)]


def on_set(state: State, user: str, changes: Limit, now: float) -> None:
    """Changes the fields that `changes` has. Running tasks go on, even beyond the new limit."""
    _put(state, user, overridden(state.limits.declared.get(user, Limit()), changes), now)


def on_remove(state: State, user: str, now: float) -> None:
    if user not in state.limits.declared:
        problem = "there is no default limit" if user == DEFAULT else f"{quoted(user)} has no limit of their own"
        raise NotFound(f"{problem}. `batchctl limit ls` lists the limits.", field="user")
    _put(state, user, None, now)


def _put(state: State, user: str, limit: Limit | None, now: float) -> None:
    limits = state.limits
    users_with_jobs = {live.job.user for live in state.live.values()}
    old_priorities = {name: limits.for_user(name).priority for name in users_with_jobs}
    limits.put(user, limit)
    state.decision.limits[user] = limit
    state.queue.rerank_users()

    new_priorities = {name: limits.for_user(name).priority for name in users_with_jobs}
    for live in state.live.values():
        job = live.job
        most = new_priorities[job.user]
        if most is None or most == old_priorities[job.user]:
            continue
        if job.policy.priority > most and not job.is_stopping:
            message = f"priority is now {most}, which is the limit of {job.user}"
            change_policy(state, live, replace(job.policy, priority=most), JobEventType.UPDATED, message, now)


def on_set_total(state: State, name: str, total: int | None) -> None:
    """Sets how much there is of a named resource. None deletes it."""
    if total is None:
        if name not in state.ledger.totals:
            raise NotFound(f"there is no resource {quoted(name)}. `batchctl resource ls` lists them.", field="name")
        for live in state.live.values():
            if name in dict(live.job.policy.shape.named):
                raise WrongState(f"{live.job.title} needs {name}. Cancel it first, or wait for it.", field="name")
    state.ledger.set_total(name, total)
    state.queue.rerank_users()
    state.queue.wake((WakeCause.NAMED_RESOURCE, name))
    state.decision.totals[name] = total
