"""Says what a job waits for. Each message reads on from "job 7 "."""

from collections.abc import Iterable
from enum import StrEnum, auto
from itertools import islice

from msgspec import Struct

from batchctl import units
from batchctl.core import pools
from batchctl.core.cluster import Cluster, Node, Scaling
from batchctl.core.jobs.dependencies import VERBS
from batchctl.core.live import LiveJob
from batchctl.core.scheduling import misfits
from batchctl.core.scheduling.dispatch import likeliest_node, usable_nodes
from batchctl.core.scheduling.ledger import Ledger
from batchctl.core.scheduling.placement import gang_places
from batchctl.core.scheduling.room import Part, Resource, amounts
from batchctl.core.specs.spec import MILLI, Policy, Shape
from batchctl.core.state import State
from batchctl.core.transitions import JobState

_ASKED = "the autoscaler has been asked for one"


class WaitKind(StrEnum):
    NOT_QUEUED = auto()
    HELD = auto()
    DEPENDENCY = auto()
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


class WaitReason(Struct, frozen=True):
    kind: WaitKind
    message: str


def wait_reason(state: State, job_id: int, now: float) -> WaitReason | None:
    live = state.live.get(job_id)
    if live is None or live.job.is_stopping or not (live.has_fresh_tasks or live.pending):
        return None
    return _own_reason(live, now) or (_reason_in_pool if live.job.policy.pool else _reason_in_queue)(state, live)


def warnings(cluster: Cluster, policy: Policy) -> list[str]:
    """For a job that is accepted only because nodes may join. With an autoscaler, that is the usual thing."""
    if cluster.is_fixed or cluster.trouble or cluster.scaling or policy.pool:
        return []
    living = {name: node for name, node in cluster.nodes.items() if node.capacity.cpu_milli and not node.is_dead}
    # A large cluster is gone through only if its first nodes will not do.
    misfit = _misfit_of(islice(living.items(), policy.least_slots), policy) and _misfit_of(living.items(), policy)
    return [f"{misfit.field}: job {misfit.need}. It waits until other nodes join."] if misfit else []


def _misfit_of(nodes: Iterable[tuple[str, Node]], policy: Policy) -> misfits.Misfit | None:
    ledger = Ledger({})
    ledger.set_nodes(dict(nodes), closed=())
    return misfits.of_nodes(ledger, policy)


def _own_reason(live: LiveJob, now: float) -> WaitReason | None:
    job, policy = live.job, live.job.policy
    if job.state is JobState.CREATED:
        return WaitReason(WaitKind.NOT_QUEUED, "was added, and waits for QueueJob")
    if policy.held:
        return WaitReason(WaitKind.HELD, f"is held; `batchctl release {job.id}` lets it go on")
    if awaited := [other for other in policy.after if other.job_id in live.awaited]:
        more = f", and for {units.count(len(awaited) - 1, 'other job')}" if len(awaited) > 1 else ""
        message = f"waits for job {awaited[0].job_id} to {VERBS[awaited[0].condition]}{more}"
        return WaitReason(WaitKind.DEPENDENCY, message)
    if live.is_early:
        return WaitReason(WaitKind.START_AFTER, f"waits for its start time, in {_left(policy.start_after, now)}")
    if live.next_attempt() is None and (first := live.pending_order.first()):
        task = f"task {first[1]}" if job.total > 1 else "its task"
        return WaitReason(WaitKind.BACKOFF, f"backs off, and retries {task} in {_left(live.next_retry_at, now)}")
    if len(live.leases) >= policy.most_slots:
        rule = "its tasks in order" if policy.in_order else f"at most {units.count(policy.most_slots, 'task')} at once"
        return WaitReason(WaitKind.MAX_PARALLEL, f"runs {rule}")
    return None


def _reason_in_pool(state: State, live: LiveJob) -> WaitReason | None:
    pool = state.pools[live.job.policy.pool]
    workers = pool.workers.on_nodes.values()
    if ready := sum(map(pools.is_ready, workers)):
        first = state.queue_of(pool.name).first()
        ahead = f"; job {first} is ahead" if first not in (None, live.job.id) else ""
        busy = "its worker is busy" if ready == 1 else f"all its {ready:,} workers are busy"
        return WaitReason(WaitKind.POOL, f"waits for the pool {pool.name}: {busy}{ahead}")
    reason = None if workers else _reason_in_queue(state, pool.workers)
    return WaitReason(
        WaitKind.POOL, f"waits for the pool {pool.name}, which {reason.message if reason else 'warms up'}"
    )


def _reason_in_queue(state: State, live: LiveJob) -> WaitReason | None:
    ledger, policy, scaling = state.ledger, live.job.policy, state.cluster.scaling
    if state.cluster.trouble:
        return WaitReason(WaitKind.ENGINE, f"waits for the engine: {state.cluster.trouble}")
    may_grow = _may_grow(scaling, ledger, policy)
    starting = scaling.starting if scaling and may_grow else 0
    growth = f"{units.count(starting, 'node')} {'is' if starting == 1 else 'are'} starting"
    if misfit := misfits.of_nodes(ledger, policy):
        if may_grow:
            return WaitReason(WaitKind.NODES_STARTING, f"{misfit.need}; {growth if starting else _ASKED}")
        never = (
            "the autoscaler cannot add room for all its tasks" if policy.is_gang else "no node type can ever hold this"
        )
        outlook = never if scaling else "no node can hold this until another joins"
        return WaitReason(WaitKind.NO_NODE, f"{misfit.need}; {outlook}")
    reason = _reason_on_nodes(state, live)
    if reason and starting:
        return WaitReason(WaitKind.NODES_STARTING, f"{reason.message}; {growth}")
    return reason


def _may_grow(scaling: Scaling | None, ledger: Ledger, policy: Policy) -> bool:
    if scaling is None:
        return False
    at_once = policy.task_count - len(gang_places(ledger.room, policy)) if policy.is_gang else 1
    return (policy.shape, at_once) not in scaling.infeasible


def _reason_on_nodes(state: State, live: LiveJob) -> WaitReason | None:
    ledger, policy, ahead = state.ledger, live.job.policy, state.blocked_before(live.job)
    shape, able = policy.shape, ledger.able_nodes(policy.shape)
    if not any(usable_nodes(ledger, live)):
        if state.drains.keys() >= set(able):
            return WaitReason(WaitKind.DRAINING, "needs a node that is not draining; `batchctl undrain` opens one")
        return WaitReason(WaitKind.MAX_PARALLEL, f"runs at most {units.count(policy.max_per_node or 0, 'task')} a node")
    node = likeliest_node(ledger, live)
    if policy.is_gang and (room_for := len(gang_places(ledger.room, policy))) < policy.task_count:
        return WaitReason(
            WaitKind.RESOURCES, f"needs room for {policy.task_count:,} tasks at once; {room_for:,} would fit"
        )
    if lacking := ledger.room.lacking(node, shape):
        is_one_of_many = len(able) > 1 and not isinstance(lacking[0], str)
        shortage = _shortage(ledger, node, shape, lacking[0])
        busy = f" on {node}, and all {len(able):,} nodes that could hold it are busy" if is_one_of_many else ""
        rivals = [f"{other.title} is ahead" for other in ahead if lacking[0] in amounts(other.policy.shape)]
        # They will not end by themselves, as a job would.
        rivals += [
            f"{other.job.title} holds some"
            for other in (pool.workers for pool in state.pools.values())
            if other is not live and node in other.slots_on and lacking[0] in amounts(other.job.policy.shape)
        ]
        return WaitReason(WaitKind.RESOURCES, "; ".join([shortage + busy, *rivals[:1]]))
    if ahead:
        return WaitReason(WaitKind.QUEUE, f"would fit, but the room is kept; {ahead[0].title} is ahead")
    return None


def _shortage(ledger: Ledger, node: str, shape: Shape, resource: Resource) -> str:
    total, free = ledger.nodes[node].capacity, ledger.room.nodes[node]
    if isinstance(resource, str):
        need = f"{dict(shape.named)[resource]} of {resource}"
        return f"needs {need}; {_free_of(ledger.room.named.get(resource, 0), ledger.totals.get(resource, 0))}"
    if resource is Part.MEMORY:
        free_memory, total_memory = units.size(max(free.memory, 0)), units.size(total.memory)
        return f"needs {units.size(shape.memory)} of memory; {free_memory} of {total_memory} is free"
    if resource is Part.CPUS:
        need = units.count(shape.cpu_milli / MILLI, "CPU")
        return f"needs {need}; {_free_of(free.cpu_milli / MILLI, total.cpu_milli / MILLI)}"
    if shape.gpu_milli < MILLI:
        most = max([0, *free.gpu_milli.values()])
        return f"needs {units.number(shape.gpu_milli / MILLI)} of a GPU; none has more than {most / MILLI:g} free"
    whole = sum(milli == MILLI for milli in free.gpu_milli.values())
    return f"needs {units.count(shape.gpu_milli // MILLI, 'GPU')}; {_free_of(whole, len(total.gpus))}"


def _free_of(free: float, total: float) -> str:
    return f"{units.number(max(free, 0))} of {units.number(total)} {'is' if free == 1 else 'are'} free"


def _left(time: float | None, now: float) -> str:
    return units.duration(max(round((time or now) - now), 1))
