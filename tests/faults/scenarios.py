"""Which workloads run together, under which faults, and on what kind of server."""

import random
from dataclasses import dataclass, field

from faults import files, kills, logs, outages, power, services, sharing, users, workloads
from faults.deliveries import deliveries
from faults.fires import fires, follow_up_of_late_inputs

_CUTS_FOR_EACH_OTHER_FAULT = 0.24
# Starting a server is most of what a fault costs. So outages come twice in a round, and these kills five times.
_CHEAP_KILLS = ["runner", "a user's runner"]


@dataclass(frozen=True)
class Scenario:
    title: str
    share: int  # of the faults of a long run, in percent
    workloads: list
    kills: dict = field(default_factory=lambda: kills.AT_RANDOM)
    outages: dict = field(default_factory=lambda: outages.DELAYS)
    cuts: dict = field(default_factory=lambda: power.CUTS)
    length: int = 100  # the faults of one trial in a long run
    kept_jobs: int | None = None  # turns retention on

    def plan(self, seed, count, has_cuts):
        """The names of `count` faults, in shuffled rounds of them all."""
        chance, planned = random.Random(seed), []
        others, cuts = [*self.kills, *self.outages], list(self.cuts) * has_cuts
        while len(planned) < count:
            more = [*others, *self.outages, *[name for name in _CHEAP_KILLS if name in others] * 4]
            more += chance.choices(cuts, k=round(len(more) * _CUTS_FOR_EACH_OTHER_FAULT)) if cuts else []
            planned += chance.sample(more, len(more))
        return planned[:count]

    def fault(self, name):
        """Its kind, its name and its function."""
        kind = next(kind for kind in ("kills", "outages", "cuts") if name in getattr(self, kind))
        return kind, name, getattr(self, kind)[name]


# Tasks that write files are not among them, as they would fail by themselves on a full disk.
_PLAIN = [
    workloads.single_job,
    workloads.array_of_short_tasks,
    workloads.separate_jobs,
    workloads.pipeline,
    workloads.retries,
    workloads.dependency,
    workloads.cancel,
    workloads.hold,
    workloads.skypilot,
    logs.logs,
    logs.log_follower,
    fires,
    follow_up_of_late_inputs,
    deliveries,
]
_STORED = [logs.logs, logs.removal, files.artifacts, files.uploads, workloads.single_job]

SCENARIOS = {
    "plain": Scenario(
        "Jobs, arrays, pipelines, schedules and notices",
        42,
        _PLAIN,
        kills.AT_RANDOM | kills.AT_POINTS | outages.WITH_A_KILL,
        outages.ENDURED,
        power.CUTS | power.CUTS_IN_PREFETCH,
    ),
    "full-disk": Scenario(
        "The same, on a disk that fills",
        3,
        _PLAIN,
        outages.WITH_A_KILL_ON_A_SMALL_DISK,
        outages.ENDURED_ON_A_SMALL_DISK,
        cuts={},
        length=50,
    ),
    "files": Scenario(
        "Outputs, artifacts, uploads, sweeps and containers",
        12,
        [files.outputs, files.artifacts, files.uploads, workloads.sweep, workloads.container, logs.logs],
    ),
    "buckets": Scenario("Inputs and outputs in a bucket", 4, [files.bucket, workloads.single_job]),
    "services": Scenario(
        "Services, pools, executors, gangs, piped input, limits and preemption",
        14,
        [
            *(services.service, services.piped_input, workloads.pool, workloads.executor, workloads.gang),
            *(sharing.limit, sharing.preemption, fires, deliveries),
        ],
    ),
    "users": Scenario("Jobs of two OS users", 6, users.WORKLOADS, users.KILLS),
    "backups": Scenario("`rm`, and backups that are restored", 8, [*_STORED, logs.backup]),
    "retention": Scenario("`rm` and retention", 8, [*_STORED, workloads.pipeline], kept_jobs=15),
    "ray": Scenario(
        "On Ray",
        3,
        [
            *(workloads.array_of_short_tasks, workloads.retries, workloads.gang),
            *(workloads.pool, services.service, logs.logs, logs.log_follower, files.outputs, files.uploads),
        ],
        kills.ON_RAY,
        outages=outages.DELAYS_ON_RAY,
        cuts={"power": power.cut},
        length=50,
    ),
}
