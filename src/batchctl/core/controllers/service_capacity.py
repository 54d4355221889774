"""Finds the services that keep each other's jobs from starting, and the updates that lack capacity."""

from collections import Counter

from batchctl.core.inputs.needed_services import fits_beside, footprint_of
from batchctl.core.model.declared import Service
from batchctl.core.state.capacity import FreeCapacity, amounts
from batchctl.core.state.services import LiveService
from batchctl.core.state.state import State
from batchctl.spec.spec import Shape


def must_sleep(state: State, service: LiveService) -> bool:
    """Whether the service has to go to sleep, or stay asleep, so that the jobs of other services can run."""
    if service.record.is_asleep:
        return _is_crowded_out(state, service)
    return service.may_sleep and not service.record.fallback and is_deadlocked(state, service)


def _is_crowded_out(state: State, service: LiveService) -> bool:
    """Whether the service's oldest job could not start beside the other services that jobs or pipelines keep awake.

    Waking the service would then take capacity from their jobs, and all of them could end up waiting for each other.
    """
    if service.tasks or not service.active or not _awake_on_demand(state, service):
        return False
    oldest = state.live[next(iter(service.active))]
    beside = [other for other in state.services if other.stays_up or other in oldest.services]
    footprints = [footprint_of(state, other.record) for other in beside]
    return not fits_beside(state, oldest.job.user, oldest.job.policy, footprints)


def is_deadlocked(state: State, service: LiveService) -> bool:
    """Whether this service and the others that are awake on demand all crowd each other out, so one must sleep."""
    return all(_is_crowded_out(state, other) for other in (service, *_awake_on_demand(state, service)))


def _awake_on_demand(state: State, other_than: LiveService) -> list[LiveService]:
    others = (service for service in state.services if service is not other_than)
    return [service for service in others if service.stays_up and service.may_sleep]


def lacks_capacity(state: State, service: Service, free: FreeCapacity) -> bool:
    """Whether a new replica fits only in the place of the older ones. A node that an autoscaler can add is free."""
    wanted, *others = (state.live[revision.job_id] for revision in service.revisions)
    slots = [slot for live in others for slot in live.slots.values()]
    shape, scaling = wanted.job.policy.shape, state.cluster.scaling
    if not slots:
        return False
    if _is_at_limit(state, service.user, shape):
        return True
    if (scaling and (shape, 1) not in scaling.infeasible) or free.holds(shape, 1):
        return False
    capacity = free.copy()
    capacity.release(slots)
    return capacity.holds(shape, 1)


def _is_at_limit(state: State, user: str, shape: Shape) -> bool:
    """Whether the user's replicas and workers leave too little of their limit for one more."""
    ceilings = state.limits.ceilings(user)
    if not ceilings:
        return False
    job_ids = [revision.job_id for service in state.services for revision in service.record.revisions]
    job_ids += [pool.job_id for pool in state.pools.values()]
    held = Counter(amounts(shape))
    for job_id in job_ids:
        live = state.live[job_id]
        if live.job.user == user:
            for resource, amount in amounts(live.job.policy.shape).items():
                held[resource] += amount * len(live.slots)
    return any(held[resource] > most for resource, most in ceilings.items() if resource in amounts(shape))
