"""GPUs in `core`: which model a job gets, what its attempts used, and why it waits for one."""

from collections.abc import Mapping

from msgspec.structs import replace

from batchctl import units
from batchctl.core.model.cluster import Cluster, Gpu
from batchctl.core.model.records import AttemptId
from batchctl.core.state.ledger import Ledger
from batchctl.core.state.state import State
from batchctl.errors import Invalid
from batchctl.spec import gpu_types
from batchctl.spec.spec import MILLI, Policy, Shape, interned

_GPUS_NAMED = 3


def with_shape_settled(ledger: Ledger, policy: Policy) -> Policy:
    """As the job is admitted: with the model of its GPUs, and the size of a whole node."""
    return _with_type_settled(ledger, ledger.sized(policy))


def _with_type_settled(ledger: Ledger, policy: Policy) -> Policy:
    """A job that would take any model is held to those that it names, if the nodes have enough of them."""
    shape = policy.shape
    if not shape.gpu_type or (named := gpu_types.named(shape.gpu_type)) == shape.gpu_type:
        return policy
    strict = replace(policy, shape=replace(shape, gpu_type=named))
    return interned(replace(policy, shape=replace(shape, gpu_type="")) if ledger.exceeds_nodes(strict) else strict)


def warnings(cluster: Cluster, policy: Policy) -> list[Invalid]:
    if (named := gpu_types.named(policy.shape.gpu_type)) == policy.shape.gpu_type:
        return []
    ledger = Ledger({})
    ledger.set_nodes(cluster.nodes, draining=())
    if _with_type_settled(ledger, policy).shape.gpu_type:
        return []
    return [Invalid("resources.gpu_type", f"no node is known to have enough of {named}, so the job takes any model")]


def on_sampled(state: State, figures: Mapping[AttemptId, tuple[int | None, float | None]]) -> None:
    """Records each attempt's peak memory and mean utilisation so far."""
    for attempt_id, (peak_memory, utilization) in figures.items():
        live = state.live.get(attempt_id.job_id)
        if live and (attempt := live.on_nodes.get(attempt_id.task_index)) and attempt.id == attempt_id:
            state.put_attempt(replace(attempt, peak_gpu_memory=peak_memory, gpu_utilization=utilization))


def seal_slots_on_busy_gpus(state: State) -> None:
    """A slot of short tasks is refilled without being granted again, so it must end when an outside process comes."""
    for name, slots in state.slots.by_node.items():
        node = state.cluster.nodes.get(name)
        if node and (busy := {gpu_id for gpu_id, gpu in node.gpus.items() if gpu.outside}):
            for slot in slots:
                slot.is_sealed |= not slot.record.worker and not busy.isdisjoint(slot.record.gpus)


def shortage(ledger: Ledger, node: str, shape: Shape) -> str | None:
    """None if counting GPUs explains it all."""
    free = ledger.free.nodes[node]
    suitable = {gpu_id: gpu for gpu_id, gpu in free.gpus.items() if free.is_of_type(gpu_id, shape)}
    if any(gpu.is_stale for gpu in suitable.values()):
        return f"needs {shape.gpus_in_words}; the driver is being asked which are free"
    with_share_free = (gpu_id for gpu_id in suitable if free.gpu_milli[gpu_id] >= min(shape.gpu_milli, MILLI))
    obstacles = [f"GPU {gpu_id} {why}" for gpu_id in with_share_free if (why := _obstacle(suitable[gpu_id], shape))]
    if not obstacles and not shape.gpu_type:
        return None
    usable = free.usable_gpu_milli(shape) // MILLI
    counted = f"{usable} of {len(suitable)} {'is' if usable == 1 else 'are'} free"
    more = [f"and {len(obstacles) - _GPUS_NAMED} more"] if obstacles[_GPUS_NAMED:] else []
    return "; ".join([f"needs {shape.gpus_in_words}", counted, *obstacles[:_GPUS_NAMED], *more])


def _obstacle(gpu: Gpu, shape: Shape) -> str:
    if gpu.outside:
        return f"is in use outside the queue, by {gpu.outside[0]}"
    return f"has {units.size(max(gpu.free_memory, 0))} free" if gpu.free_memory < shape.gpu_memory else ""
