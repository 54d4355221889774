"""Checks that the services in a job's `needs` exist, and that the job fits beside their replicas."""

from collections.abc import Iterable, Sequence
from itertools import islice

from batchctl import units
from batchctl.core.model.declared import Footprint, Service
from batchctl.core.model.principal import Owned
from batchctl.core.state.capacity import Resource, amounts, take_places
from batchctl.core.state.services import unknown_service
from batchctl.core.state.state import State
from batchctl.errors import Forbidden, Invalid, quoted
from batchctl.spec.spec import Policy


def footprint_of(state: State, service: Service) -> Footprint:
    return Footprint(service.name, service.user, state.live[service.revision.job_id].job.policy, service.size)


def check(state: State, owner: Owned, policy: Policy, new: Sequence[Footprint] = ()) -> None:
    """Refuses a job whose services are unknown, another user's, or leave no capacity for it.

    `new` has the services that are created together with the job.
    """
    footprints = []
    for name in policy.needs:
        if own := [footprint for footprint in new if footprint.name == name]:
            footprints += own
            continue
        service = state.services.find_for_job(name, policy)
        if service is None:
            raise unknown_service(name, "needs")
        if service.record.os_user != owner.os_user:
            problem = f"{service.record.title} belongs to {quoted(service.record.user)}, and serves only their jobs."
            raise Forbidden(f"{problem} Create one of your own.", field="needs")
        footprints.append(footprint_of(state, service.record))
    if footprints and not fits_beside(state, owner.user, policy, footprints):
        raise too_large("needs", "the job", footprints)


def fits_beside(state: State, user: str, policy: Policy, services: Sequence[Footprint]) -> bool:
    """Whether the user's job could start if nothing but these services ran."""
    own = [service for service in services if service.user == user]
    if _exceeds(state.ledger.totals.items(), policy, services):
        return False
    if _exceeds(state.limits.ceilings(user).items(), policy, own):
        return False
    has_autoscaler = state.cluster.scaling is not None
    return has_autoscaler or _fits_on_nodes(state, policy, services)


def _exceeds(totals: Iterable[tuple[Resource, int]], policy: Policy, services: Sequence[Footprint]) -> bool:
    """Whether the job and the services compete for a resource, and need more than its total together."""
    for resource, total in totals:
        needed = amounts(policy.shape).get(resource, 0) * policy.min_slots
        held = sum(amounts(service.policy.shape).get(resource, 0) * service.size for service in services)
        if needed and held and needed + held > total:
            return True
    return False


def _fits_on_nodes(state: State, policy: Policy, services: Sequence[Footprint]) -> bool:
    if not services or state.ledger.exceeds_nodes(policy):  # A job that fits no node is refused for that reason.
        return True
    capacity = state.ledger.idle.copy()
    for service in services:
        if len(list(islice(take_places(capacity, service.policy, {}), service.size))) < service.size:
            return not state.cluster.is_fixed  # The service itself waits for more nodes.
    return capacity.holds(policy.shape, policy.min_slots, policy.max_per_node)


def too_large(field: str, job: str, services: Sequence[Footprint]) -> Invalid:
    problem = (
        f"{job} could never fit beside {_listed(services)}: together they need more than the server has or allows."
    )
    remedy = "Ask for less for either, as with `cpus` or `gpus`, or have fewer replicas."
    return Invalid(field, f"{problem} {remedy}", mentions=["cpus", "gpus"])


def _listed(services: Sequence[Footprint]) -> str:
    return " and ".join(f"{units.count(service.size, 'replica')} of the service {service.name}" for service in services)
