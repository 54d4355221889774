"""Which model of GPU a job gets, what its attempts used of it, and why it waits for one."""

from collections.abc import Mapping

from msgspec.structs import replace

from batchctl import units
from batchctl.core.model.cluster import Cluster
from batchctl.core.model.records import AttemptId
from batchctl.core.state.ledger import Ledger
from batchctl.core.state.state import State
from batchctl.errors import Invalid
from batchctl.spec import gpu_types
from batchctl.spec.spec import MILLI, Policy, Shape, interned

_GPUS_NAMED = 3


def with_type_chosen(ledger: Ledger, policy: Policy) -> Policy:
    """Decides the GPU type of a job that prefers some models and would take any: those, if the nodes have enough."""
    shape = policy.shape
    if not shape.gpu_type:
        return policy
    preferred = gpu_types.named(shape.gpu_type)
    if preferred == shape.gpu_type:
        return policy
    strict = replace(policy, shape=replace(shape, gpu_type=preferred))
    if ledger.exceeds_nodes(strict):
        return interned(replace(policy, shape=replace(shape, gpu_type="")))
    return interned(strict)


def warnings(cluster: Cluster, policy: Policy) -> list[Invalid]:
    """Warns if a new job will not get the model of GPU that it prefers."""
    if (named := gpu_types.named(policy.shape.gpu_type)) == policy.shape.gpu_type:
        return []
    if with_type_chosen(Ledger.of_idle_nodes(cluster.nodes), policy).shape.gpu_type:
        return []
    return [Invalid("resources.gpu_type", f"no node is known to have enough of {named}, so the job takes any model")]


def on_sampled(state: State, figures: Mapping[AttemptId, tuple[int | None, float | None]]) -> None:
    """Records each attempt's peak memory and mean utilisation so far."""
    for attempt_id, (peak_memory, utilization) in figures.items():
        live = state.live.get(attempt_id.job_id)
        if live and (attempt := live.on_nodes.get(attempt_id.task_index)) and attempt.id == attempt_id:
            state.put_attempt(replace(attempt, peak_gpu_memory=peak_memory, gpu_utilization=utilization))


def seal_slots_on_busy_gpus(state: State) -> None:
    """Stops refilling the slots whose GPUs an outside process has begun to use."""
    for name, slots in state.slots.by_node.items():
        node = state.cluster.nodes.get(name)
        if node and (busy := {gpu_id for gpu_id, gpu in node.gpus.items() if gpu.outside}):
            for slot in slots:
                slot.is_sealed |= not slot.record.worker and not busy.isdisjoint(slot.record.gpus)


def shortage(ledger: Ledger, node: str, shape: Shape) -> str | None:
    """Says why the node's GPUs do not suit the shape. None if all that is wrong is that too few are free."""
    free = ledger.free.nodes[node]
    need = f"needs {shape.gpus_in_words}"
    suitable = {gpu_id: gpu for gpu_id, gpu in free.gpus.items() if free.is_of_type(gpu_id, shape)}
    if any(gpu.is_stale for gpu in suitable.values()):
        return f"{need}; the driver is being asked which are free"

    obstacles = []
    for gpu_id, gpu in suitable.items():
        if free.gpu_milli[gpu_id] < min(shape.gpu_milli, MILLI):
            continue  # Our own tasks hold it.
        if gpu.outside:
            obstacles.append(f"GPU {gpu_id} is in use outside the queue, by {gpu.outside[0]}")
        elif gpu.free_memory < shape.gpu_memory:
            obstacles.append(f"GPU {gpu_id} has {units.size(max(gpu.free_memory, 0))} free")
    if not obstacles and not shape.gpu_type:
        return None

    usable = free.usable_gpu_milli(shape) // MILLI
    parts = [need, f"{usable} of {len(suitable)} {'is' if usable == 1 else 'are'} free", *obstacles[:_GPUS_NAMED]]
    if len(obstacles) > _GPUS_NAMED:
        parts.append(f"and {len(obstacles) - _GPUS_NAMED} more")
    return "; ".join(parts)
