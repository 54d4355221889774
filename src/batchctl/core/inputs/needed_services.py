"""Checks that the services which a job needs exist, and that it can run beside them."""

from collections.abc import Sequence
from itertools import islice

from batchctl import units
from batchctl.core.model.declared import Footprint, Service
from batchctl.core.model.principal import Owned
from batchctl.core.state.capacity import amounts, places
from batchctl.core.state.services import LiveService, unknown_service
from batchctl.core.state.state import State
from batchctl.errors import Forbidden, Invalid, quoted
from batchctl.spec.spec import Policy


def footprint_of(state: State, service: Service) -> Footprint:
    return Footprint(service.name, service.user, state.live[service.revision.job_id].job.policy, service.size)


def check(state: State, owner: Owned, policy: Policy, new: Sequence[Footprint] = ()) -> None:
    """`new` has the services that are made together with the job."""
    footprints = []
    for name in policy.needs:
        if own := [service for service in new if service.name == name]:
            footprints += own
        elif not (service := state.services.find_need(name, policy)):
            raise unknown_service(name, "needs")
        elif service.record.os_user != owner.os_user:
            problem = f"{service.record.title} belongs to {quoted(service.record.user)}, and serves only their jobs."
            raise Forbidden(f"{problem} Create one of your own.", field="needs")
        else:
            footprints.append(footprint_of(state, service.record))
    if footprints and not fits_beside(state, owner.user, policy, footprints):
        raise too_large("needs", "the job", footprints)


def is_crowded_out(state: State, service: LiveService) -> bool:
    """Whether the service's oldest job could not start beside the other services that jobs or pipelines keep awake.

    Waking it would then only take capacity from the jobs of those, and all of them could end up waiting for each other.
    """
    if service.tasks or not service.active or not _awake_on_demand(state, service):
        return False
    live = state.live[next(iter(service.active))]
    beside = [footprint_of(state, one.record) for one in state.services if one.stays_up or one in live.needs]
    return not fits_beside(state, live.job.user, live.job.policy, beside)


def is_deadlocked(state: State, service: LiveService) -> bool:
    """Whether none of those services has a job that could start, so that one of them must go to sleep."""
    return all(is_crowded_out(state, one) for one in (service, *_awake_on_demand(state, service)))


def _awake_on_demand(state: State, other_than: LiveService) -> list[LiveService]:
    return [one for one in state.services if one is not other_than and one.stays_up and one.may_sleep]


def fits_beside(state: State, user: str, policy: Policy, services: Sequence[Footprint]) -> bool:
    """Whether the user's job could start if nothing but these services ran. An autoscaler can add a node for it."""
    own = [service for service in services if service.user == user]
    for totals, holders in ((state.ledger.totals.items(), services), (state.limits.ceilings(user).items(), own)):
        for resource, total in totals:
            need = amounts(policy.shape).get(resource, 0) * policy.min_slots
            held = sum(amounts(service.policy.shape).get(resource, 0) * service.size for service in holders)
            if need and held and need + held > total:
                return False
    return state.cluster.scaling is not None or _fits_on_nodes(state, policy, services)


def _fits_on_nodes(state: State, policy: Policy, services: Sequence[Footprint]) -> bool:
    if not services or state.ledger.exceeds_nodes(policy):  # That has a refusal of its own.
        return True
    capacity = state.ledger.idle.copy()
    for service in services:
        if len(list(islice(places(capacity, service.policy, {}), service.size))) < service.size:
            return not state.cluster.is_fixed  # The service itself waits for more nodes.
    return capacity.holds(policy.shape, policy.min_slots, policy.max_per_node)


def too_large(field: str, job: str, services: Sequence[Footprint]) -> Invalid:
    problem = (
        f"{job} could never fit beside {_listed(services)}: together they need more than the server has or allows."
    )
    remedy = "Ask for less for either, as with `cpus` or `gpus`, or have fewer replicas."
    return Invalid(field, f"{problem} {remedy}", mentions=["cpus", "gpus"])


def _listed(services: Sequence[Footprint]) -> str:
    return " and ".join(f"{units.count(one.size, 'replica')} of the service {one.name}" for one in services)
