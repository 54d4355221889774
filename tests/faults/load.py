"""Real clients, each on a thread of its own, and all that the server has answered."""

import itertools
import random
import threading
import time
import traceback
from dataclasses import dataclass, field

import grpc

from batchctl import BatchctlError, Client, LimitReached, Unavailable
from batchctl.jobs.v1.jobs_pb2_grpc import JobsServiceStub
from harness.conditions import WAIT_TIMEOUT, until
from harness.server import OPTIONS, state_of

_LONGEST_REST = 0.3
_RETRY_DELAY = 0.1
# Builtins alone, and an empty file: neither a limit on descriptors nor one on file sizes can stop it.
_NOTE_THE_RUN = ': > "$RUNS/$BATCH_JOB_ID.$BATCH_TASK_INDEX.$BATCH_TASK_RETRY_ATTEMPT-$$"'


@dataclass
class Observed:
    names: dict[int, str] = field(default_factory=dict)  # of the jobs that were acknowledged
    outcomes: dict[int, str] = field(default_factory=dict)  # the final states that were seen, or promised by a cancel
    gangs: set[int] = field(default_factory=set)
    events: list = field(default_factory=list)
    errors: list[str] = field(default_factory=list)


class Load:
    def __init__(self, rig, workloads, seed):
        self.rig = rig
        self.observed = Observed()
        self.client = Client(home=rig.home.path, start_server=False)
        self._numbers = itertools.count()
        self._is_ending, self._is_closed = threading.Event(), False
        self._users = [
            self._start(self._repeat, workload, random.Random(f"{seed} {workload.__name__}")) for workload in workloads
        ]
        self._watcher = self._start(self._watch)

    def wait_for_events(self, count):
        wanted = len(self.observed.events) + count
        until(lambda: len(self.observed.events) >= wanted or self.observed.errors)

    def finish(self):
        """Lets each user come to the end of their workload."""
        self._is_ending.set()
        until(lambda: not any(user.is_alive() for user in self._users))

    def close(self):
        self._is_closed = True
        self._is_ending.set()
        self.client.close()
        for thread in [*self._users, self._watcher]:
            thread.join(WAIT_TIMEOUT)
            assert not thread.is_alive()

    def new_name(self):
        return f"job-{next(self._numbers)}"

    def script(self, line):
        return f"export RUNS={self.rig.runs}; {_NOTE_THE_RUN}; {line}"

    def command(self, line):
        return ["sh", "-c", self.script(line)]

    def submit(self, line, **options):
        return self.submit_job(command=self.command(line), **{"workdir": "/", **options})

    def submit_job(self, **options):
        name = self.new_name()
        options |= {"name": name, "request_id": name, "env": {"RUNS": self.rig.runs}}
        job = self.retry(lambda: self.client.submit(**options))
        self.acknowledged(job.id, name)
        if "gang" in options:
            self.observed.gangs.add(job.id)
        return job

    def acknowledged(self, job_id, name):
        assert self.observed.names.setdefault(job_id, name) == name, f"the id {job_id} was given twice"

    def saw(self, job_id, outcome):
        assert self.observed.outcomes.setdefault(job_id, outcome) == outcome, f"job {job_id} became {outcome}"

    def wait(self, job):
        ended = self.retry(job.wait)
        self.saw(job.id, state_of(ended))
        return ended

    def sky(self, call):
        """Calls `jobs.v1` over TCP, as SkyPilot does."""
        return self.over_tcp(JobsServiceStub, call)

    def over_tcp(self, stub, call):
        def once():
            if not (address := self.rig.address):
                raise Unavailable("the server has no address yet")
            with grpc.insecure_channel(address, OPTIONS) as channel:
                return call(stub(channel))

        return self.retry(once)

    def retry(self, call):
        """Repeats a call for as long as it is refused in a way that asks for that."""
        while not self._is_closed:
            try:
                return call()
            except Unavailable:
                pass
            except LimitReached as error:
                if "takes no new jobs" not in str(error):
                    raise
            except grpc.RpcError as error:
                if error.code().name not in ("UNAVAILABLE", "CANCELLED") and "takes no new jobs" not in error.details():
                    raise
            time.sleep(_RETRY_DELAY)
        raise BatchctlError("the load is closed")

    def _repeat(self, workload, chance):
        while not self._is_ending.wait(chance.uniform(0, _LONGEST_REST)):
            workload(self, chance)

    def _watch(self):
        def follow():
            after = self.observed.events[-1].sequence if self.observed.events else 0
            for event in self.client.events(after_sequence=after, follow=True):
                self.observed.events.append(event)

        self.retry(follow)

    def _start(self, work, *arguments):
        def run():
            try:
                work(*arguments)
            except Exception:
                if not self._is_closed:
                    self.observed.errors.append(traceback.format_exc())

        thread = threading.Thread(target=run, daemon=True)
        thread.start()
        return thread
