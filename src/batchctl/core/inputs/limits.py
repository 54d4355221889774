"""What administrators do to users' limits, and how much of each limit is in use. `scheduler.limits` enforces them."""

from functools import partial

from msgspec import Struct
from msgspec.structs import replace

from batchctl.core.inputs.jobs import change_policy
from batchctl.core.model.declared import Limit
from batchctl.core.model.events import JobEventType
from batchctl.core.state.capacity import CPUS, GPUS, MEMORY
from batchctl.core.state.limits import DEFAULT, overridden
from batchctl.core.state.state import State
from batchctl.errors import NotFound, WrongState, quoted
from batchctl.spec.spec import Shape


class LimitView(Struct, frozen=True):
    user: str
    limit: Limit  # with what it takes over from the default
    is_declared: bool  # Otherwise the user is shown only for having work.
    held: Shape
    queued: int


def view_of(state: State, user: str) -> LimitView:
    held_by, limits = partial(state.ledger.held_by, user), state.limits
    held = Shape(held_by(CPUS), held_by(MEMORY), held_by(GPUS))
    return LimitView(user, limits.of(user), user in limits.declared, held, state.index.queued[user])


def views(state: State) -> list[LimitView]:
    """The declared limits, and the users with work to whom the default applies."""
    declared = state.limits.declared
    with_work = {*state.ledger.users, *+state.index.queued} if DEFAULT in declared else ()
    return [view_of(state, user) for user in sorted({*declared, *with_work})]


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
    old = {name: limits.of(name).priority for name in {live.job.user for live in state.live.values()}}
    limits.put(user, limit)
    state.decision.limits[user] = limit
    state.queue.rerank_users()
    changed = {name: most for name in old if (most := limits.of(name).priority) not in (None, old[name])}
    for live in state.live.values() if changed else ():
        policy, most = live.job.policy, changed.get(live.job.user)
        if most is not None and policy.priority > most and not live.job.is_stopping:
            message = f"priority is now {most}, which is the limit of {live.job.user}"
            change_policy(state, live, replace(policy, priority=most), JobEventType.UPDATED, message, now)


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
    state.decision.totals[name] = total
