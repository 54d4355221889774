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
from batchctl.core.state.subqueues import Need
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

    def of(self, user: str) -> Limit:
        default = self.declared.get(DEFAULT, _NO_LIMIT)
        return overridden(default, self.declared[user]) if user in self.declared else default

    def ceilings(self, user: str) -> Amounts:
        """The most that the user's slots may hold, of the resources that are limited."""
        if user not in self._ceilings:
            limit = self.of(user)
            most = ((GPUS, limit.gpu_milli), (MEMORY, limit.memory), (CPUS, limit.cpu_milli))
            self._ceilings[user] = {resource: amount for resource, amount in most if amount is not None}
        return self._ceilings[user]

    def slots_left(self, user: str, shape: Shape, besides: Counter[Resource] | None = None) -> int:
        """How many more slots of the shape the user may have. Negative if the limit is below what they hold."""
        left, needs = sys.maxsize, amounts(shape)
        for resource, most in self.ceilings(user).items():
            if resource in needs:
                held = self._ledger.held_by(user, resource) + (besides[resource] if besides else 0)
                left = min(left, (most - held) // needs[resource])
        return left

    def allows(self, user: str, need: Need) -> bool:
        return self.slots_left(user, need.shape) >= need.slots

    def could_allow_later(self, job: Job) -> bool:
        """Whether the job waits for its user's limit, and would fit it if they held less."""
        needs, slots = amounts(job.policy.shape), job.policy.min_slots
        is_possible = all(needs.get(one, 0) * slots <= most for one, most in self.ceilings(job.user).items())
        return is_possible and not self.allows(job.user, Need.of(job))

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
            if (need := amounts(shape).get(resource, 0) * slots) > most and not isinstance(resource, str):
                option, at_once = resource.name.lower(), " in all" if slots > 1 else ""
                problem = f"{subject} needs {_spelled(resource, need)}{at_once}, but the limit of {user} is"
                remedy = f"Lower `{option}`, or {_REMEDY}"
                raise Invalid(
                    f"resources.{option}", f"{problem} {_spelled(resource, most)}. {remedy}", mentions=[option]
                )

    def check_priority(self, user: str, priority: int) -> None:
        if (most := self.of(user).priority) is not None and priority > most:
            raise Invalid("priority", f"is {priority}, but the limit of {user} is {most}. Lower it, or {_REMEDY}")

    def check_queued(self, user: str, queued: int, jobs: int) -> None:
        if (most := self.of(user).queued) is not None and queued + jobs > most:
            problem = f"{user} has {units.count(queued, 'queued job')}, and {jobs:,} more would pass their limit"
            raise Exhausted(f"{problem} of {most:,}. Make one job of many tasks, wait for some to start, or {_REMEDY}")

    def check(self, submission: Submission) -> None:
        """Refuses a spec that its user's limit could never let run."""
        user, spec, policy = submission.user, submission.spec, submission.spec.policy
        if not policy.pool:
            self.check_fits(user, policy.shape, policy.min_slots)
        # `admitted` lowers the default priority, which the user did not choose, and that of a retry.
        if spec.has_priority and not submission.retry_of:
            self.check_priority(user, policy.priority)
        if (most := self.of(user).timeout) and spec.timeout and spec.timeout > most:
            problem = f"is {units.duration(spec.timeout)}, but the limit of {user} is {units.duration(most)}."
            raise Invalid("timeout", f"{problem} Lower it, or {_REMEDY}")

    def admitted(self, user: str, spec: JobSpec, *, is_replica: bool = False) -> Policy:
        """The policy of a new job, which gets from its user's limit what its spec leaves open."""
        limit, policy = self.of(user), spec.policy
        timeout = None
        if not (spec.timeout or is_replica):
            default = self._default_timeout if spec.time_limit is None else None
            timeout = min(filter(None, (limit.timeout, default)), default=None)
        has_memory_limit = policy.pool or (policy.shape.memory and not spec.soft_memory)
        return interned(
            replace(
                policy,
                priority=policy.priority if limit.priority is None else min(policy.priority, limit.priority),
                time_limit=(replace(spec, timeout=timeout) if timeout else spec).time_limit,
                imposed_timeout=timeout,
                imposed_memory=None if has_memory_limit else limit.memory,
            )
        )


def overridden(limit: Limit, changes: Limit) -> Limit:
    return replace(limit, **{name: value for name, value in asdict(changes).items() if value is not None})


def _spelled(resource: Resource, amount: int) -> str:
    if resource is MEMORY:
        return f"{units.size(amount)} of memory"
    return units.count(amount / MILLI, "CPU" if resource is CPUS else "GPU")
