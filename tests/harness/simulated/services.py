"""The simulation with services beside its jobs."""

from msgspec.structs import replace

from batchctl.core.controllers import pipelines, service_capacity, service_requests
from batchctl.core.inputs import execs
from batchctl.core.model.declared import NewService, Service
from batchctl.core.model.events import ServiceEvent
from batchctl.core.model.records import Failure, FailureKind, JobKind
from batchctl.core.model.reports import Ended, Probed
from batchctl.spec.spec import JobSpec, PipelineMembership, Policy, Probe, ServiceRules, Shape, Submission
from harness.simulated.cluster import ADMIN
from harness.simulated.jobs import Simulation
from harness.simulated.store import Store

NAMES = ("x", "y")
CRASH = Failure(FailureKind.EXIT_CODE, "crashed")


class ServiceStore(Store):
    @property
    def services(self):
        return self.all_of(Service)

    def commit(self, decision):
        super().commit(replace(decision, events=[one for one in decision.events if not isinstance(one, ServiceEvent)]))

    def replicas_of(self, name):
        job_ids = {revision.job_id for revision in self.services[name].revisions}
        return [attempt for attempt in self.on_nodes.values() if attempt.id.job_id in job_ids]

    def _check_replay(self, job):
        if job.kind is not JobKind.SERVICE:
            super()._check_replay(job)


class ServiceSimulation(Simulation):
    def __init__(self, seed):
        super().__init__(seed)
        self.store = ServiceStore()

    def moves(self):
        own = {self.create: 1, self.update: 0.7, self.scale: 0.4, self.remove: 0.1, self.harm_replica: 0.7}
        own[self.exec_in_replica] = 0.1
        return super().moves() | {self.submit: 1, self.submit_with_needs: 2, self.submit_pipeline: 0.3} | own

    def any_service(self, name, user="a"):
        pick = self.random.choice
        shape = Shape(pick([250, 250, 1000, 2500]), gpu_milli=pick([0, 0, 0, 1000]))
        probe = Probe(ready_exec=pick(["sound"] * 3 + ["broken"]))
        spec = JobSpec(name=name, probe=probe, policy=Policy(shape, has_setup=True))
        return NewService(ServiceRules(name, pick([1, 1, 2, 3]), pick([None, 2])), Submission(spec, user))

    def create(self):
        service_requests.on_create(self.state, self.any_service(self.random.choice(NAMES)), self.now)

    def update(self):
        name = self.state.services.named(self.random.choice(NAMES)).record.name
        based_on = self.state.services.named(name).record.revision.job_id
        service_requests.on_update(self.state, name, self.any_service(name), based_on, ADMIN, self.now)

    def scale(self):
        service_requests.on_scale(self.state, self.random.choice(NAMES), self.random.randint(0, 3), ADMIN, self.now)

    def remove(self):
        service_requests.on_remove(self.state, self.random.choice(NAMES), ADMIN, self.now)
        if self.random.random() < 0.5:
            self.create()

    def exec_in_replica(self):
        job, number = execs.find_replica(self.state, self.random.choice(NAMES), None, ADMIN)
        execs.on_exec(self.state, job, number, "true", ADMIN, self.now)

    def submit_with_needs(self):
        self.submit(replace(self.any_policy(), needs=tuple(self.random.sample(NAMES, self.random.choice([1, 1, 2])))))

    def submit_pipeline(self):
        policy = Policy(Shape(250), task_count=3, needs=("own",), membership=PipelineMembership(0, 0))
        jobs = [Submission(JobSpec(policy=policy), "a")]
        pipelines.on_create(self.state, jobs, self.find, self.now, [self.any_service("own")])

    def harm_replica(self):
        if replicas := sorted(self.engine.ready & set(self.engine.attempt_ids())):
            replica = self.random.choice(replicas)
            if self.random.random() < 0.5:
                self.end_replica(replica, CRASH)
            else:
                self.engine.ready.remove(replica)
                self.engine.report(Probed(replica, self.now, f"host:{replica}", "is sick"))

    def work_in(self, slot, waiting):
        engine, replica = self.engine, waiting[0]
        if not self.is_worker(replica):
            super().work_in(slot, waiting)
        elif replica not in engine.begun:
            self.begin(replica)
        elif replica in engine.stopping:
            self.end_replica(replica, None)
        elif self.store.submissions[replica.job_id].spec.probe.ready_exec == "broken":
            self.end_replica(replica, CRASH)
        elif replica not in engine.ready:
            engine.ready.add(replica)
            engine.report(Probed(replica, self.now, f"host:{replica}", ""))

    def end_replica(self, replica, failure):
        self.engine.remove(replica)
        self.engine.report(Ended(replica, self.now, failure=failure, stopped=failure is None))

    def check_starts(self, decision):
        super().check_starts(decision)
        store = self.store
        self.seen.update(event.type for event in decision.events if isinstance(event, ServiceEvent))
        ready = {one.address: store.jobs[one.id.job_id].owner for one in store.on_nodes.values() if one.is_ready}
        for attempt in (attempt for attempts in decision.starts.values() for attempt in attempts):
            got = [ready.get(address, "").partition("@")[0] for address in (attempt.endpoints or "").split()]
            assert tuple(got) == store.jobs[attempt.id.job_id].policy.needs, "a task starts without a ready replica"
            self.seen["routed"] += bool(got)
        in_use = {address for one in store.on_nodes.values() for address in (one.endpoints or "").split()}
        for name, service in store.services.items():
            replicas = store.replicas_of(name)
            assert not any(one.stopped_at and one.address in in_use for one in replicas), "a replica in use is stopped"
            for job_id in decision.starts.keys() & {revision.job_id for revision in service.revisions}:
                retiring = self.state.services.named(name).retiring
                own = [one for one in replicas if one.id.job_id == job_id and one.id not in retiring]
                assert len(own) <= service.size, "more replicas start than the service should have"
            self.seen["displaced"] += service.displaced

    def finish(self):
        """Services keep their capacity, so when all is quiet, one goes. No job may wait for one that is able."""
        while self.state.services:
            self.work_while(lambda: not self.is_quiet())
            for live in self.jobs_left():
                if live.may_start_tasks and (awaited := live.awaited_service):
                    is_up = awaited.record.is_up or service_capacity.must_sleep(self.state, awaited)
                    assert is_up, "a job waits for a service that sleeps"
            for one in self.state.services:
                if one.stays_up and one.may_sleep and not one.record.fallback:
                    assert not service_capacity.is_deadlocked(self.state, one), (
                        "services keep each other's jobs from starting"
                    )
            for service in self.store.services.values():
                has_pipeline = any(live.job.policy.membership for live in self.jobs_left())
                assert not service.pipeline_id or service.ended_at or has_pipeline, "a service outlives its pipeline"
                assert service.is_up or not self.store.replicas_of(service.name), "a service that is down has replicas"
            if service := next(iter(self.state.services), None):
                service_requests.on_remove(self.state, service.record.name, ADMIN, self.now)
            self.commit()
        super().finish()

    def is_quiet(self):
        return self.engine.is_idle() and self.state.index.timers.first() is None
