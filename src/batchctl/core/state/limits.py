"""What each user may hold at once, and may ask for.

CPUs, memory and GPUs are counted over a user's slots, so a pool's workers count, and prefetched attempts do not count
twice. The other limits are checked when a job is accepted.
"""

import sys
from collections import Counter
from collections.abc import Mapping

from msgspec.structs import asdict, replace

from batchctl import units
from batchctl.core.model.declared import Limit
from batchctl.core.model.records import Job
from batchctl.core.state.capacity import CPUS, GPUS, MEMORY, Amounts, Resource, amounts
from batchctl.core.state.ledger import Ledger
from batchctl.core.state.live import earliest
from batchctl.core.state.subqueues import SlotRequest
from batchctl.errors import Exhausted, Invalid
from batchctl.spec.spec import MILLI, JobSpec, Policy, Shape, Submission, interned

DEFAULT = ""  # in place of a user's name: the limit of every user, in each field that their own leaves out
_NO_LIMIT = Limit()
_REMEDY = "ask an administrator, who can change it with `batchctl limit set`."


class Limits:
    def __init__(self, ledger: Ledger, declared: Mapping[str, Limit], default_timeout: float | None = None) -> None:
        self.declared = dict(declared)
        self._default_timeout = default_timeout
        self._ledger = ledger
        self._ceilings: dict[str, Amounts] = {}

    def put(self, user: str, limit: Limit | None) -> None:
        self._ceilings.clear()
        if limit is None:
            del self.declared[user]
        else:
            self.declared[user] = limit

    def for_user(self, user: str) -> Limit:
        """The user's own limit, with the default's value in each field that it leaves out."""
        default = self.declared.get(DEFAULT, _NO_LIMIT)
        return overridden(default, self.declared[user]) if user in self.declared else default

    def ceilings(self, user: str) -> Amounts:
        """The most that the user's slots may hold, of the resources that are limited."""
        if user not in self._ceilings:
            limit = self.for_user(user)
            most = ((GPUS, limit.gpu_milli), (MEMORY, limit.memory), (CPUS, limit.cpu_milli))
            self._ceilings[user] = {resource: amount for resource, amount in most if amount is not None}
        return self._ceilings[user]

    def slots_left(self, user: str, shape: Shape, promised: Counter[Resource] | None = None) -> int:
        """How many more slots of the shape the user may have, if `promised` counts as held too.

        It is negative if the limit is below what they hold.
        """
        left = sys.maxsize
        for resource, most in self.ceilings(user).items():
            if each := amounts(shape).get(resource):
                held = self._ledger.held_by(user, resource)
                if promised:
                    held += promised[resource]
                left = min(left, (most - held) // each)
        return left

    def allows(self, user: str, request: SlotRequest) -> bool:
        return self.slots_left(user, request.shape) >= request.slots

    def could_allow_later(self, job: Job) -> bool:
        """Whether the job waits for its user's limit, and would fit it if they held less."""
        needed = amounts(job.policy.shape)
        for resource, most in self.ceilings(job.user).items():
            if needed.get(resource, 0) * job.policy.min_slots > most:
                return False
        return not self.allows(job.user, SlotRequest.for_job(job))

    def obstacle(self, user: str, policy: Policy) -> str | None:
        """Which limit keeps the job from its next slot, in words that follow "job 7"."""
        for resource, most in self.ceilings(user).items():
            need = amounts(policy.shape).get(resource, 0) * policy.min_slots
            held = self._ledger.held_by(user, resource)
            if need and held + need > most:
                limit = f"needs {_spelled(resource, need)}, but the limit of {user} is {_spelled(resource, most)}"
                if need > most:
                    return f"{limit}; it waits until an administrator raises that"
                return f"{limit}; their work holds {_spelled(resource, held)}"
        return None

    def check_fits(self, user: str, shape: Shape, slots: int = 1, subject: str = "job") -> None:
        """Refuses what the user could not hold at once even if they held nothing else."""
        for resource, most in self.ceilings(user).items():
            need = amounts(shape).get(resource, 0) * slots
            if need > most and not isinstance(resource, str):
                option = resource.name.lower()
                needs = f"{subject} needs {_spelled(resource, need)}{' in all' if slots > 1 else ''}"
                problem = f"{needs}, but the limit of {user} is {_spelled(resource, most)}."
                raise Invalid(f"resources.{option}", f"{problem} Lower `{option}`, or {_REMEDY}", mentions=[option])

    def check_priority(self, user: str, priority: int) -> None:
        if (most := self.for_user(user).priority) is not None and priority > most:
            raise Invalid("priority", f"is {priority}, but the limit of {user} is {most}. Lower it, or {_REMEDY}")

    def check_queued(self, user: str, queued: int, jobs: int) -> None:
        if (most := self.for_user(user).queued) is not None and queued + jobs > most:
            problem = f"{user} has {units.count(queued, 'queued job')}, and {jobs:,} more would pass their limit"
            raise Exhausted(f"{problem} of {most:,}. Make one job of many tasks, wait for some to start, or {_REMEDY}")

    def check(self, submission: Submission) -> None:
        """Refuses a spec that its user's limit could never let run."""
        user, spec, policy = submission.user, submission.spec, submission.spec.policy
        if not policy.pool:
            self.check_fits(user, policy.shape, policy.min_slots)
        # The user did not choose the default priority or that of a retry, so `applied_to` lowers those instead.
        if spec.has_priority and not submission.retry_of:
            self.check_priority(user, policy.priority)
        if (most := self.for_user(user).timeout) and spec.timeout and spec.timeout > most:
            problem = f"is {units.duration(spec.timeout)}, but the limit of {user} is {units.duration(most)}."
            raise Invalid("timeout", f"{problem} Lower it, or {_REMEDY}")

    def applied_to(self, user: str, spec: JobSpec, *, is_replica: bool = False) -> Policy:
        """The policy of a new job, with its user's limits on priority, time and memory applied."""
        limit, policy = self.for_user(user), spec.policy
        priority = policy.priority if limit.priority is None else min(policy.priority, limit.priority)

        time_limit = spec.time_limit
        timeout = None
        if not (spec.timeout or is_replica):
            timeout = earliest((limit.timeout, self._default_timeout if time_limit is None else None))
        if timeout:
            time_limit = replace(spec, timeout=timeout).time_limit

        has_memory_limit = policy.pool or (policy.shape.memory and not spec.soft_memory)
        memory = None if has_memory_limit else limit.memory
        return interned(
            replace(policy, priority=priority, time_limit=time_limit, imposed_timeout=timeout, imposed_memory=memory)
        )


def overridden(limit: Limit, changes: Limit) -> Limit:
    """Returns `limit` with the fields that `changes` sets."""
    return replace(limit, **{name: value for name, value in asdict(changes).items() if value is not None})


def _spelled(resource: Resource, amount: int) -> str:
    if resource is MEMORY:
        return f"{units.size(amount)} of memory"
    return units.count(amount / MILLI, "CPU" if resource is CPUS else "GPU")
