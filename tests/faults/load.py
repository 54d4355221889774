"""Real clients, which start work when a trial needs some, and all that the server has answered."""

import itertools
import random
import threading
import time
import traceback
from contextlib import suppress
from dataclasses import dataclass, field

import grpc

from batchctl import BatchctlError, Client, LimitReached, NotFound, Unavailable
from batchctl.jobs.v1.jobs_pb2_grpc import JobsServiceStub
from harness.conditions import WAIT_TIMEOUT, until
from harness.server import OPTIONS, state_of

_MOST_AT_ONCE = 4  # `work_until` starts no workload beside more than these.
_QUIET = 0.05  # It starts one after this long with no event.
_RETRY_DELAY = 0.1
# Builtins alone, and an empty file: neither a limit on descriptors nor one on file sizes can stop it.
_NOTE_THE_RUN = ': > "$RUNS/$BATCH_JOB_ID.$BATCH_TASK_INDEX.$BATCH_TASK_RETRY_ATTEMPT-$$"'


class UserFailed(Exception):
    """A workload has raised. `Observed.errors` has its traceback."""


@dataclass
class Observed:
    names: dict[int, str] = field(default_factory=dict)  # of the jobs that were acknowledged
    outcomes: dict[int, str] = field(default_factory=dict)  # the final states that were seen, or promised by a cancel
    gangs: set[int] = field(default_factory=set)
    removed: set[int] = field(default_factory=set)  # the jobs that somebody has asked to delete
    events: list = field(default_factory=list)
    errors: list[str] = field(default_factory=list)


class Load:
    def __init__(self, rig, workloads, seed, kept_jobs=None):
        """With `kept_jobs`, retention removes all but so many of the jobs that have ended."""
        self.rig, rig.load = rig, self
        self.kept_jobs = kept_jobs
        self.observed = Observed()
        self.lasting = []  # Checks of what has been promised. Each runs again when the faults are over.
        self.backup = None  # restores the latest one, and checks it
        self.client = Client(home=rig.home.path, start_server=False)
        self.own_client = self.client  # It stays open where `client` is another user's.
        self._numbers = itertools.count()
        self._is_closed = False
        self._chances = {workload: random.Random(f"{seed} {workload.__name__}") for workload in workloads}
        self._turns = itertools.cycle(random.Random(seed).sample(workloads, len(workloads)))
        self._users = {}  # the latest thread of each workload
        self._running_jobs = set()
        self._watching_client = Client(home=rig.home.path, start_server=False)
        self._watcher = self._start(self._watch, self._watching_client)

    @property
    def is_busy(self):
        """Whether a job has begun its tasks, and has not ended."""
        return bool(self._running_jobs)

    def start(self, workload=None):
        """By default the next in turn. None runs twice at once."""
        workload = workload or next(self._turns)
        if not (workload in self._users and self._users[workload].is_alive()):
            self._users[workload] = self._start(workload, self, self._chances[workload])

    def start_all(self):
        for workload in self._chances:
            self.start(workload)

    def work_until(self, condition, workload=None):
        """Starts workloads whenever little is happening. So the cost of a trial follows its faults, not its time."""
        seen, since = len(self.observed.events), time.monotonic()

        def is_done():
            nonlocal seen, since
            if time.monotonic() > since + _QUIET:
                is_quiet = seen == len(self.observed.events)
                if workload or (is_quiet and sum(user.is_alive() for user in self._users.values()) < _MOST_AT_ONCE):
                    self.start(workload)
                seen, since = len(self.observed.events), time.monotonic()
            if self.observed.errors:
                raise UserFailed
            return condition()

        return until(is_done)

    def attempt(self, work, *arguments):
        """Notes what it raises. Retention may take a job from under its user: a check says whether that was due."""
        try:
            with suppress(*[NotFound] if self.kept_jobs else []):
                work(*arguments)
        except Exception:
            if not self._is_closed:
                self.observed.errors.append(traceback.format_exc())

    def hold_to(self, check):
        """Runs the check now, and again at the end, when later faults have had their chance."""
        check()
        self.lasting.append(check)

    def finish(self):
        """Lets each user come to the end of their workload."""
        until(lambda: not any(user.is_alive() for user in self._users.values()))

    def stop_watching(self):
        self._watching_client, client = None, self._watching_client
        if client:
            client.close()
        self._watcher.join(WAIT_TIMEOUT)

    def close(self):
        self._is_closed = True
        self.client.close()
        self.stop_watching()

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

    def check_job(self, job_id):
        """Raises if it is gone for no reason. With commits lost, users and the final checks would wait in vain."""
        if job_id and not self.kept_jobs:
            name = None
            with suppress(NotFound):
                name = self.retry(self.client.job(job_id).get).name
            assert name == self.observed.names[job_id] or job_id in self.observed.removed, f"job {job_id} is gone"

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

    def _watch(self, client):
        def follow():
            after = self.observed.events[-1].sequence if self.observed.events else 0
            for event in client.events(after_sequence=after, follow=True):
                self.observed.events.append(event)
                if event.final:
                    self._running_jobs.discard(event.job_id)
                elif event.HasField("task"):
                    self._running_jobs.add(event.job_id)

        try:
            self.retry(follow)
        except BatchctlError:
            if self._watching_client:
                raise

    def _start(self, work, *arguments):
        thread = threading.Thread(target=self.attempt, args=(work, *arguments), daemon=True)
        thread.start()
        return thread
