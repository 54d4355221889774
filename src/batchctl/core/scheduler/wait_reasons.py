"""Says what a job waits for. Each message completes a sentence that starts with "job 7"."""

import math
import shlex
from enum import StrEnum, auto
from itertools import islice

from msgspec import Struct

from batchctl import units
from batchctl.core.model.cluster import Cluster, Scaling
from batchctl.core.model.declared import Service
from batchctl.core.model.records import Job, StopReason
from batchctl.core.model.transitions import JobState
from batchctl.core.scheduler import gpus
from batchctl.core.state.capacity import CPUS, MEMORY, Resource, amounts, gang_places
from batchctl.core.state.ledger import Ledger
from batchctl.core.state.live import LiveJob
from batchctl.core.state.reservations import Reservation
from batchctl.core.state.state import State
from batchctl.spec.spec import MILLI, Policy, Shape

_ASKED = "the autoscaler has been asked for one"


class WaitKind(StrEnum):
    NOT_QUEUED = auto()
    HELD = auto()
    DEPENDENCY = auto()
    DEPENDENCY_UNMET = auto()
    START_AFTER = auto()
    BACKOFF = auto()
    MAX_PARALLEL = auto()
    RESOURCES = auto()
    QUEUE = auto()
    DRAINING = auto()
    NODES_STARTING = auto()
    NO_NODE = auto()
    ENGINE = auto()
    POOL = auto()
    INPUTS = auto()
    SCHEDULE = auto()
    SERVICE = auto()
    LIMIT = auto()
    PREEMPTION = auto()


class WaitReason(Struct, frozen=True):
    kind: WaitKind
    message: str


def wait_reason(state: State, job_id: int, now: float) -> WaitReason | None:
    """None if the job has no task that waits."""
    live = state.live.get(job_id)
    if live is None:
        return None
    policy = live.job.policy
    if (state.cluster.trouble or state.cluster.silent) and (reason := _reason_in_stop(state, live)):
        return reason
    if live.job.is_stopping:
        return None
    if policy.preemptible and (reason := _reason_in_eviction(live)):
        return reason
    if not (live.has_untried_tasks or live.pending):
        return None
    if live.awaits_earlier_run and not policy.held:
        ahead = f"job {state.schedules.run_ahead_of(live.job)}, of an earlier fire"
        return WaitReason(WaitKind.SCHEDULE, f"waits for {ahead} of the schedule {policy.schedule}")
    if job_id in state.index.expandable:
        return WaitReason(WaitKind.INPUTS, "waits while its inputs are listed")

    reason = _reason_in_hold(live) or _reason_in_dependencies(live) or _own_reason(state, live, now)
    if reason is None:
        reason = _reason_in_pool(state, live, now) if policy.pool else _reason_in_queue(state, live, now)
    if reason and live.pending and (attempt := live.next_attempt()) and attempt.stopped_by:
        return WaitReason(reason.kind, f"was preempted for {attempt.stopped_by}, and {reason.message}")
    return reason


def warnings(cluster: Cluster, policy: Policy) -> list[str]:
    """Warns of a job that is accepted only because nodes may join, unless an autoscaler will add them."""
    if cluster.is_fixed or cluster.trouble or cluster.scaling or policy.pool:
        return []
    living = {name: node for name, node in cluster.nodes.items() if node.capacity.cpu_milli and not node.is_dead}
    # All nodes of a large cluster are checked only if the job does not fit the first few.
    first_few = dict(islice(living.items(), policy.min_slots))
    if not Ledger.of_idle_nodes(first_few).exceeds_nodes(policy):
        return []
    problem = Ledger.of_idle_nodes(living).exceeds_nodes(policy)
    return [f"{problem.field}: job {problem.need}. It waits until other nodes join."] if problem else []


def _reason_in_stop(state: State, live: LiveJob) -> WaitReason | None:
    nodes = [attempt.slot.node for attempt in live.on_nodes.values() if attempt.slot and live.is_cancelled(attempt)]
    if nodes and (why := state.cluster.why_unreachable(nodes)):
        outlook = "They are stopped when that ends, or count as lost if it lasts"
        return WaitReason(WaitKind.ENGINE, f"cannot reach the tasks that it has to stop: {why}. {outlook}")
    return None


def _reason_in_eviction(live: LiveJob) -> WaitReason | None:
    for slot in live.slots.values():
        if slot.first.stop_reason is StopReason.PREEMPTED:
            message = f"is being preempted for {slot.first.stopped_by}, and is then queued again"
            return WaitReason(WaitKind.PREEMPTION, message)
    return None


def reason_of_service(state: State, service: Service, now: float) -> WaitReason:
    """Why the service has too few ready replicas."""
    live, name = state.live[service.revision.job_id], service.name
    if not service.size:
        return WaitReason(WaitKind.SERVICE, f"is scaled to 0; `batchctl service scale {name} 1` starts it")
    if service.is_asleep:
        return WaitReason(WaitKind.SERVICE, "sleeps until other services leave capacity for it and its job")
    last = f"; {service.last_failure}" if service.last_failure and service.crashes and not service.fallback else ""
    for replica in live.on_nodes.values():
        if not replica.is_ready and not replica.stopped_at:
            why = f"is not ready: {replica.probe_error}" if replica.probe_error else "is starting"
            return WaitReason(WaitKind.SERVICE, why + last)
    if service.backoff_until and not service.fallback:
        return WaitReason(WaitKind.BACKOFF, f"starts its next replica in {_left(service.backoff_until, now)}{last}")
    if state.services.named(name).retiring:
        return WaitReason(WaitKind.SERVICE, "stops an old replica first, once no task uses it")
    queued = _reason_in_queue(state, live, now) if live.wants_a_slot else None
    return queued or WaitReason(WaitKind.SERVICE, "is starting")


def _reason_in_hold(live: LiveJob) -> WaitReason | None:
    job, policy = live.job, live.job.policy
    if job.state is JobState.CREATED:
        return WaitReason(WaitKind.NOT_QUEUED, "was added, and waits for QueueJob")
    if policy.held_by:
        return WaitReason(WaitKind.HELD, f"is held by {policy.held_by}; only an administrator can release it")
    if policy.held:
        return WaitReason(WaitKind.HELD, f"is held; `batchctl release {job.id}` lets it go on")
    if live.lacks_os_user:
        remedy = f"`batchctl user assign {shlex.quote(job.user)} --os-user USER`"
        return WaitReason(WaitKind.HELD, f"is held, as it has no OS user; an administrator names one with {remedy}")
    return None


def _reason_in_dependencies(live: LiveJob) -> WaitReason | None:
    policy = live.job.policy
    if policy.unmet_dependency:
        cause = f"its dependency on job {policy.unmet_dependency} can no longer be met"
        return WaitReason(WaitKind.DEPENDENCY_UNMET, f"waits until it is cancelled, as {cause}")
    if live.awaited:
        dependency = next(iter(live.awaited.values()))[0]
        message = f"waits for {dependency.subject} to {dependency.condition.verb}"
        if others := len(live.awaited) - 1:
            message += f", {'or' if policy.after_any else 'and'} for {units.count(others, 'other job')}"
        return WaitReason(WaitKind.DEPENDENCY, message)
    if ahead := live.same_named_ahead:
        return WaitReason(WaitKind.DEPENDENCY, f"waits for job {ahead}, which has the same name")
    if live.same_index_jobs and not live.pending:
        message = f"waits for the tasks of the same index in job {next(iter(live.same_index_jobs))}"
        return WaitReason(WaitKind.DEPENDENCY, message)
    if policy.has_unmet_tasks and not live.pending:
        return WaitReason(WaitKind.DEPENDENCY, "starts no more tasks, as their dependency can no longer be met")
    return None


def _own_reason(state: State, live: LiveJob, now: float) -> WaitReason | None:
    """The job's own options can keep it out of the queue: its start time, services, retry delay or `max_parallel`."""
    job, policy = live.job, live.job.policy
    if live.awaits_start_time:
        return WaitReason(WaitKind.START_AFTER, f"waits for its start time, in {_left(policy.start_after, now)}")
    if service := live.awaited_service:
        why = reason_of_service(state, service.record, now).message
        return WaitReason(WaitKind.SERVICE, f"waits for the {service.record.title}, which {why}")
    if live.next_attempt() is None and (index := live.pending_order.first()) is not None:
        task = f"task {index}" if job.total > 1 else "its task"
        return WaitReason(WaitKind.BACKOFF, f"backs off, and retries {task} in {_left(live.next_retry_at, now)}")
    if len(live.slots) >= job.max_slots:
        rule = "its tasks in order" if policy.in_order else f"at most {units.count(job.max_slots, 'task')} at once"
        return WaitReason(WaitKind.MAX_PARALLEL, f"runs {rule}")
    return None


def _reason_in_pool(state: State, live: LiveJob, now: float) -> WaitReason | None:
    pool = state.pools[live.job.policy.pool]
    workers = state.live[pool.job_id]
    if ready := sum(worker.is_ready for worker in workers.on_nodes.values()):
        first = state.index.queue_of(pool.name).first()
        ahead = f"; job {first} is ahead" if first not in (None, live.job.id) else ""
        busy = "its worker is busy" if ready == 1 else f"all its {ready:,} workers are busy"
        return WaitReason(WaitKind.POOL, f"waits for the pool {pool.name}: {busy}{ahead}")
    if not workers.on_nodes and pool.backoff_until and pool.last_crash:
        why = f"starts its next worker in {_left(pool.backoff_until, now)}. The last one: {pool.last_crash.message}"
    else:
        reason = None if workers.on_nodes else _reason_in_queue(state, workers, now)
        why = reason.message if reason else "warms up"
    return WaitReason(WaitKind.POOL, f"waits for the pool {pool.name}, which {why}")


def _reason_in_queue(state: State, live: LiveJob, now: float) -> WaitReason | None:
    ledger, policy, scaling = state.ledger, live.job.policy, state.cluster.scaling
    if state.cluster.trouble:
        return WaitReason(WaitKind.ENGINE, f"waits for the engine: {state.cluster.trouble}")
    if obstacle := state.limits.obstacle(live.job.user, policy):
        return WaitReason(WaitKind.LIMIT, obstacle)
    for reservation in state.reservations.made:
        if reservation.is_promised and reservation.live is live:
            return WaitReason(WaitKind.PREEMPTION, _eviction_for(state, reservation))

    may_grow = _may_grow(scaling, ledger, policy)
    starting = scaling.starting if scaling and may_grow else 0
    growth = f"{units.count(starting, 'node')} {'is' if starting == 1 else 'are'} starting"
    if problem := ledger.exceeds_nodes(policy):
        if may_grow:
            return WaitReason(WaitKind.NODES_STARTING, f"{problem.need}; {growth if starting else _ASKED}")
        if not scaling:
            outlook = "no node can hold this until another joins"
        elif policy.is_gang:
            outlook = "the autoscaler cannot add capacity for all its tasks"
        else:
            outlook = "no node type can ever hold this"
        return WaitReason(WaitKind.NO_NODE, f"{problem.need}; {outlook}")
    reason = _reason_on_nodes(state, live, now)
    if reason and starting:
        return WaitReason(WaitKind.NODES_STARTING, f"{reason.message}; {growth}")
    if live.prefetched and not reason:
        return WaitReason(WaitKind.QUEUE, "starts as soon as the short jobs ahead of it have ended")
    return reason


def _eviction_for(state: State, promise: Reservation) -> str:
    slots = (slot for node in promise.slots_on for slot in state.slots.by_node.get(node, ()))
    titles = [*{slot.live.job.title: None for slot in slots if slot.first.stop_reason is StopReason.PREEMPTED}]
    if not titles:
        return "waits for tasks that are being stopped"
    more = f" and of {units.count(len(titles) - 1, 'other job')}" if titles[1:] else ""
    return f"waits for the preempted tasks of {titles[0]}{more} to end"


def _may_grow(scaling: Scaling | None, ledger: Ledger, policy: Policy) -> bool:
    if scaling is None:
        return False
    at_once = policy.task_count - len(gang_places(ledger.free, policy)) if policy.is_gang else 1
    return (policy.shape, at_once) not in scaling.infeasible


def _reason_on_nodes(state: State, live: LiveJob, now: float) -> WaitReason | None:
    """Why a job that would fit idle nodes does not fit now."""
    ledger, policy = state.ledger, live.job.policy
    node = ledger.likeliest_node(live)
    if node is None:
        if state.drains.keys() >= set(ledger.feasible_nodes(policy.shape)):
            return WaitReason(WaitKind.DRAINING, "needs a node that is not draining; `batchctl undrain` opens one")
        return WaitReason(WaitKind.MAX_PARALLEL, f"runs at most {units.count(policy.max_per_node or 0, 'task')} a node")
    if policy.is_gang and (fitting := len(gang_places(ledger.free, policy))) < policy.task_count:
        message = f"needs capacity for {policy.task_count:,} tasks at once; {fitting:,} would fit"
        return WaitReason(WaitKind.RESOURCES, "; ".join([message, *_why_unreserved(ledger, live, node)]))
    if lacking := ledger.free.lacking(node, policy.shape):
        return _reason_in_shortage(state, live, node, lacking[0])
    needed = amounts(policy.shape).keys()
    for reservation in state.reservations_before(live.job):
        if any(withheld.keys() & needed for withheld in reservation.withheld.values()):
            message = f"would fit, but {reservation.live.job.title} is ahead and has reserved the capacity"
            return WaitReason(WaitKind.QUEUE, message + _how_long(reservation, now))
    return None


def _reason_in_shortage(state: State, live: LiveJob, node: str, resource: Resource) -> WaitReason:
    ledger, shape = state.ledger, live.job.policy.shape
    shortage = _shortage(ledger, node, shape, resource)
    node_count = len(ledger.feasible_nodes(shape))
    if node_count > 1 and not isinstance(resource, str):
        shortage += f" on {node}, and all {node_count:,} nodes that could hold it are busy"
    ahead = _first_prefetched_before(state, live.job)
    ahead += [reservation.live.job for reservation in state.reservations_before(live.job)]
    rivals = [job for job in ahead if resource in amounts(job.policy.shape)]
    causes = _why_unreserved(ledger, live, node) or [f"{rival.title} is ahead" for rival in rivals[:1]]
    return WaitReason(WaitKind.RESOURCES, "; ".join([shortage, *causes]))


def _first_prefetched_before(state: State, job: Job) -> list[Job]:
    first = next(iter(state.prefetched_jobs.values()), None)
    if first and state.queue.rank_of(first.job) < state.queue.rank_of(job):
        return [first.job]
    return []


def _why_unreserved(ledger: Ledger, live: LiveJob, node: str) -> list[str]:
    """Names a long-running task or a pool that the job has to wait for, if there is one."""
    policy = live.job.policy
    if ledger.reservable.holds(policy.shape, policy.min_slots, policy.max_per_node):
        return []
    reservable, slots = ledger.reservable, min(policy.min_slots, policy.max_per_node or policy.min_slots)
    lacking = reservable.named_shortfall(policy.shape, policy.min_slots)
    resources = lacking or reservable.nodes[node].shortfall(policy.shape, slots)
    holders = [slot for resource in resources for slot in ledger.slots_holding(node, resource) if slot.is_unending]
    # A long-running task is named before a replica, because the job will reserve again when that task ends.
    if holder := next((slot.live.job for slot in holders if slot.is_long_running), None):
        limit = "has no time limit" if holder.policy.time_limit is None else "is past its time limit"
        outlook = "reservation_timeout has passed, so other jobs go first until that task ends"
        return [f"{holder.title} holds some and {limit}; {outlook}"]
    return [f"{slot.live.job.title} holds some" for slot in holders if slot.live is not live][:1]


def _how_long(reservation: Reservation, now: float) -> str:
    if not reservation.blockers:
        return ""
    if reservation.latest_start < math.inf:
        until = f"; it starts within {_left(reservation.latest_start, now)}"
    elif reservation.times_out_at < math.inf:
        until = f"; that times out in {_left(reservation.times_out_at, now)}"
    else:
        until = ""
    if reservation.earliest_start >= now + 1:
        window = _left(reservation.earliest_start, now)
        return f"{until}, and a task whose --timeout and --grace add up to less than {window} can go first"
    return until


def _shortage(ledger: Ledger, node: str, shape: Shape, resource: Resource) -> str:
    total, free = ledger.nodes[node].capacity, ledger.free.nodes[node]
    if isinstance(resource, str):
        need = f"{dict(shape.named)[resource]} of {resource}"
        return f"needs {need}; {_free_of(ledger.free.named.get(resource, 0), ledger.totals.get(resource, 0))}"
    if resource is MEMORY:
        free_memory, total_memory = units.size(max(free.memory, 0)), units.size(total.memory)
        return f"needs {units.size(shape.memory)} of memory; {free_memory} of {total_memory} is free"
    if resource is CPUS:
        need = units.count(shape.cpu_milli / MILLI, "CPU")
        return f"needs {need}; {_free_of(free.cpu_milli / MILLI, total.cpu_milli / MILLI)}"
    if explained := gpus.shortage(ledger, node, shape):
        return explained
    if shape.gpu_milli < MILLI:
        most = max([0, *free.gpu_milli.values()])
        return f"needs {units.number(shape.gpu_milli / MILLI)} of a GPU; none has more than {most / MILLI:g} free"
    whole = sum(milli == MILLI for milli in free.gpu_milli.values())
    return f"needs {units.count(shape.gpu_milli // MILLI, 'GPU')}; {_free_of(whole, len(total.gpus))}"


def _free_of(free: float, total: float) -> str:
    return f"{units.number(max(free, 0))} of {units.number(total)} {'is' if free == 1 else 'are'} free"


def _left(time: float | None, now: float) -> str:
    return units.duration(max(round((time or now) - now), 1))
