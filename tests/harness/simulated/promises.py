"""What `core` must never do, as the books of the simulated store and engine would show it."""

from collections import Counter, defaultdict

from batchctl.core.model.records import FailureKind
from batchctl.core.model.transitions import JobState
from batchctl.core.scheduler.wait_reasons import wait_reason
from batchctl.spec.spec import Condition
from harness.simulated.cluster import NODES
from harness.simulated.store import LICENCES


def check_capacity(store, engine):
    assert min(free_beside(store, engine.slots, LICENCES).values()) >= 0, "a node is over-committed"


def free_beside(store, slots, licences):
    free = Counter(licence=licences)
    for name, node in NODES.items():
        free.update({(name, "cpu"): node.cpu_milli, (name, "memory"): node.memory})
        free.update({(name, gpu): 1000 for gpu in node.gpus})
    for job_id, slot in (key for key in slots if not key[1].worker):
        shape = store.jobs[job_id].policy.shape
        free.subtract({(slot.node, "cpu"): shape.cpu_milli, (slot.node, "memory"): shape.memory, **dict(shape.named)})
        free.subtract({(slot.node, gpu): shape.gpu_milli // len(slot.gpus) for gpu in slot.gpus})
        assert bool(slot.gpus) == bool(shape.gpu_milli)
    return free


def fits(store, job, slots, free):
    """Whether the job's next slot, or its gang, fits in `free`."""
    policy, shape, count = job.policy, job.policy.shape, 0
    for name in NODES.keys() - store.drains.keys():
        limits = [free[name, "cpu"] // shape.cpu_milli, policy.min_slots * shape.accepts({"size": name})]
        if shape.memory:
            limits.append(free[name, "memory"] // shape.memory)
        if part := min(shape.gpu_milli, 1000):
            limits.append(sum(free[name, gpu] // part for gpu in NODES[name].gpus) // (shape.gpu_milli // part))
        if policy.max_per_node:
            limits.append(policy.max_per_node - sum(owner == job.id and slot.node == name for owner, slot in slots))
        count += min(limits)
    return count >= policy.min_slots and all(free[name] >= n * policy.min_slots for name, n in shape.named)


def is_within_limit(store, job, slots, more):
    """Whether its user's slots keep to their limit, in all that the job needs, with its next slot or gang if `more`."""
    shapes = [store.jobs[n].policy.shape for n, slot in slots if store.jobs[n].user == job.user and not slot.worker]
    shapes += [job.policy.shape] * more * job.policy.min_slots
    for name in ("cpu_milli", "gpu_milli", "memory"):
        own, default = (getattr(store.limits.get(user), name, None) for user in (job.user, ""))
        most = default if own is None else own
        if most is not None and getattr(job.policy.shape, name) and sum(getattr(one, name) for one in shapes) > most:
            return False
    return True


def slots_in(store):
    """Each with one of its jobs."""
    jobs = {slot: job_id for job_id, slot in store.prefetched_jobs.items()}
    jobs |= {attempt.slot: attempt.id.job_id for attempt in store.on_nodes.values()}
    return {(job_id, slot) for slot, job_id in jobs.items()}


def jobs_that_fit(store, state):
    slots = slots_in(store)
    free = free_beside(store, slots, store.totals["licence"])
    waiting = (live.job for live in state.live.values() if live.wants_a_slot and not live.job.policy.pool)
    return [job for job in waiting if fits(store, job, slots, free) and is_within_limit(store, job, slots, more=1)]


def check_waiting(store, state, now, seen):
    """A job that fits waits only for a reservation, and says so. No job reserves while a pool is in its way."""
    holding = [one.live.job for one in state.reservations.made if one.withheld]
    if not all(one.live.wants_a_slot for one in state.reservations.made):
        return  # Its last tasks have just been prefetched. The report of their start brings the next dispatch.
    for job in jobs_that_fit(store, state):
        seen["reserved"] += 1
        reason = wait_reason(state, job.id, now)
        if (reason and reason.kind == "preemption") or any(one.is_promised for one in state.reservations.made):
            continue  # Part of its user's limit, too, may be kept for a job that has evicted.
        assert holding, "a job that fits waits for nothing"
        assert reason, "a job waits without a reason"
        assert any(f"{other.title} is ahead and has reserved" in reason.message for other in holding), reason
        assert job.policy.max_per_node or not state.reservations.available.holds(
            job.policy.shape, job.policy.min_slots
        ), "a job waits though it fits beside the reservations"
    workers = {
        (one.id.job_id, one.slot)
        for one in store.on_nodes.values()
        if store.jobs[one.id.job_id].is_internal and one.started_at
    }
    for job in (one.live.job for one in state.reservations.made if one.withheld and not one.is_promised):
        free = free_beside(store, workers, store.totals["licence"])
        assert fits(store, job, workers, free), "a job reserves capacity behind a pool"


def check_starts(store, engine, decision, checks_dependencies=True):
    numbers = [slot.number for _, slot in slots_in(store)]
    assert len(numbers) == len(set(numbers)), "two slots have one number"
    for job_id, attempts in decision.starts.items():
        policy = store.jobs[job_id].policy
        assert not policy.held, "a held job started"
        assert not engine.begun & {attempt.id for attempt in attempts}, "an attempt runs twice"
        for other in policy.after if checks_dependencies else ():
            outcome = store.jobs[other.job_id].state
            assert outcome.is_final, "a dependency was not awaited"
            assert other.condition in (Condition.FINISHED, str(outcome)), "a dependency broke"
        before = {slot for (_, slot), waiting in engine.slots.items() if any(one.job_id == job_id for one in waiting)}
        after = before | {attempt.slot for attempt in attempts}
        assert len(after) <= max(store.jobs[job_id].max_slots, len(before)), "more run than max_parallel allows"
        assert not policy.is_gang or (len(after), before) == (policy.task_count, set()), "a gang starts in part"
        assert max(Counter(slot.node for slot in after).values()) <= (policy.max_per_node or len(after))
        for node in {attempt.slot.node for attempt in attempts}:
            assert node not in store.drains, "a draining node gets work"
            assert policy.shape.accepts({"size": node})


def check_prefetched_jobs(store, engine, state, now, seen):
    """Such a job looks like any that waits, and keeps no job waiting that should go first."""
    for job in map(store.jobs.get, store.prefetched_jobs):
        assert job.started_at is None
        assert not store.task_states[job.id], "a job that only waits has a task's event"
        assert (job.id, job.next_task, 0) not in store.attempts, "a job that only waits has an attempt"
        assert job.is_stopping or wait_reason(state, job.id, now), "a job waits without a reason"
    for (_, slot), waiting in engine.slots.items():
        jobs = [store.jobs[attempt_id.job_id] for attempt_id in waiting]
        assert len({(job.user, job.os_user, job.policy.shape) for job in jobs}) == 1, "unlike jobs share a slot"
        for job in (job for job in jobs[1:] if job.id in store.prefetched_jobs):
            seen["prefetched job"] += 1
            assert not job.policy.held, "a held job will start"
            assert not job.is_stopping, "a stopped job will start"
            assert slot.node not in store.drains, "a job will start on a draining node"
            assert is_within_limit(store, job, slots_in(store), more=0), "a job will start above its user's limit"
            for other in (live.job for live in state.live.values() if live.wants_a_slot):
                if (other.user, other.policy.shape, other.policy.is_gang) == (job.user, job.policy.shape, False):
                    is_ahead = (-other.policy.priority, other.id) < (-job.policy.priority, job.id)
                    is_excused = other.policy.pool or other.policy.max_per_node
                    assert not is_ahead or is_excused, "a job is overtaken"


def check_history(store, engine, seen):
    tries = defaultdict(list)
    for attempt_id, attempt in sorted(store.attempts.items()):
        assert attempt.state.is_final
        assert (attempt.started_at is not None) == (attempt_id in engine.begun), "a run went unrecorded"
        assert not attempt.failure or "not by this server" not in attempt.failure.message, "a stop had no reason"
        tries[attempt_id[:2]].append(attempt)
    for (job_id, _), attempts in tries.items():
        rules = store.jobs[job_id].policy.retries
        kinds = [attempt.failure.kind for attempt in attempts[:-1] if attempt.failure]
        seen.update(kinds)
        spent = (
            kind
            for kind in kinds
            if kind not in (FailureKind.DRAINED, FailureKind.PREEMPTED, FailureKind.REQUEUED, FailureKind.GANG)
        )
        retried = Counter(kind is FailureKind.LOST for kind in spent)
        if store.jobs[job_id].policy.is_gang:  # Its retries are spent by the cause, whichever task had it.
            assert len(attempts) == len(tries[job_id, 0]), "a gang is retried in part"
            continue
        assert retried <= Counter({True: rules.after_loss, False: rules.after_failure}), "too many retries"
    for job in store.jobs.values():
        assert not job.unfinished
        assert (job.state is JobState.SUCCEEDED) == (job.succeeded == job.total and not job.is_stopping)
        seen[job.failure.kind if job.failure else job.state] += 1
