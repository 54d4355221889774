"""The actor between a driver and a node's runner. It keeps every report and log until the server has stored it.

An agent outlives drivers. Each driver begins with `hello` and a new epoch, after which the agent ignores messages of
earlier epochs. So an attempt that `hello` leaves out never started here, and never will.
"""

import asyncio
import itertools
import os
import tempfile
from collections import Counter, defaultdict
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

from batchctl import os_users
from batchctl.engines.gateway import UNAVAILABLE, Message
from batchctl.engines.local import machine
from batchctl.engines.local.user_files import PASSABLE, UserFiles, give_to_user, why_not_as_user
from batchctl.engines.ray.node import workdirs
from batchctl.engines.ray.node.attempt import NodeAttempt
from batchctl.engines.ray.node.supervisor import Supervisor
from batchctl.engines.ray.node.tunnels import Tunnels
from batchctl.engines.ray.node.wire import Assign, FromAgent, Hello, Relayed, ToAgent
from batchctl.engines.ray.node.workdirs import JobDirectories
from batchctl.engines.sampling import Sample, Sampler, Target
from batchctl.errors import WrongState
from batchctl.os_users import OsUser
from batchctl.runner import protocol
from batchctl.runner.results import failed_outright

# Too high, and `status` and `logs` lag behind the node. Too low spends the driver's time on calls.
_BATCH_DELAY = 0.075
_REPLY_SIZE = 4 * 1024 * 1024
_SWEEP_EVERY = 30.0


class _ReplyTimer:
    """Decides when `receive` answers. A call through Ray costs more than a short task, so reports are batched."""

    def __init__(self) -> None:
        self._slot_of: dict[str, str] = {}  # of the attempts that have not ended
        self._left: Counter[str] = Counter()  # by slot
        self._refill_at: dict[str, int] = {}  # by slot: a quarter of what it had when it was last sent attempts
        self._is_due = asyncio.Event()
        self._timer: asyncio.TimerHandle | None = None

    async def wait(self) -> None:
        await self._is_due.wait()
        self._is_due.clear()
        if self._timer:
            self._timer.cancel()
            self._timer = None

    def soon(self) -> None:
        self._timer = self._timer or asyncio.get_running_loop().call_later(_BATCH_DELAY, self.now)

    def now(self) -> None:
        self._is_due.set()

    def on_arrival(self, attempt_id: str, slot: str) -> None:
        self._slot_of[attempt_id] = slot
        self._left[slot] += 1
        self._refill_at[slot] = max(self._left[slot] // 4, 1)

    def on_end(self, attempt_id: str) -> None:
        if slot := self._slot_of.pop(attempt_id, None):
            self._left[slot] -= 1
            if self._left[slot] in (self._refill_at[slot], 0):  # More must arrive before the slot is idle.
                self.now()
            if not self._left[slot]:
                del self._left[slot], self._refill_at[slot]


class Agent:
    """A driver calls its public methods through Ray."""

    # The first `hello` sets these.
    _directory: Path
    _job_directories: JobDirectories

    def __init__(self, node: str) -> None:
        self._node = node
        self._attempts: dict[str, NodeAttempt] = {}
        self._subscribed: set[str] = set()  # the attempts on which the present driver wants reports
        self._changed: dict[str, None] = {}  # of those, the ones that may have something to send
        self._unstarted: list[FromAgent] = []
        self._relayed: dict[int, asyncio.Future[Message]] = {}  # the requests that await the server's answer
        self._relay_numbers = itertools.count()
        self._unsent_requests: list[FromAgent] = []
        self._epoch = ""
        self._reply = _ReplyTimer()
        self._tunnels = Tunnels()
        self._sampling = ThreadPoolExecutor(1)
        self._runner_lock = asyncio.Lock()
        self._runners: dict[OsUser | None, Supervisor] = {}  # None is our own user
        self._supervising: list[asyncio.Task[None]] = []  # the runners of other users
        self._background: asyncio.Future[tuple[None, None]] | None = None

    async def hello(self, epoch: str) -> Hello:
        async with self._runner_lock:
            if not self._background:
                await self._open()
            self._epoch = epoch
            self._subscribed.clear()
            self._changed.clear()
            self._unstarted.clear()
            self._unsent_requests.clear()
            for number in list(self._relayed):  # They may have been lost on the way, and will be made again.
                self._on_answer(number, UNAVAILABLE)
            self._tunnels.close_all()
            self._reply.now()
            wanted = [attempt for attempt in self._attempts.values() if not attempt.is_forgotten]
            return Hello(attempts={attempt.id: attempt.placement for attempt in wanted})

    async def send(self, epoch: str, messages: list[ToAgent]) -> None:
        async with self._runner_lock:
            if epoch == self._epoch:
                for message in messages:
                    self._execute(message)

    async def receive(self, epoch: str) -> list[FromAgent]:
        """Waits until there are messages. Raises the error of a background task, at which the driver ends us."""
        while epoch == self._epoch:
            await self._reply.wait()
            for task in (self._background, *self._supervising):
                if task and task.done():
                    task.result()
            if epoch != self._epoch:
                self._reply.now()  # It may have been meant for the call that has taken our place.
            elif unsent := self._collect_unsent():
                return unsent
        return []

    async def sample(self, targets: dict[str, Target], with_processes: bool) -> dict[str, Sample]:
        ids = {protocol.marker(self._runner_of(attempt_id).name, attempt_id): attempt_id for attempt_id in targets}
        sampler = Sampler({marker: targets[attempt_id] for marker, attempt_id in ids.items()})
        await asyncio.get_running_loop().run_in_executor(self._sampling, sampler.read, with_processes)
        return {ids[marker]: sample for marker, sample in sampler.samples.items()}

    async def open_stream(self, name: str, attempt_id: str) -> None:
        self._runner_of(attempt_id).connect(self._tunnels.open(name))

    async def read_stream(self, name: str) -> bytes:
        return await self._tunnels.read(name)

    async def write_stream(self, name: str, data: bytes) -> None:
        await self._tunnels.write(name, data)

    async def close_stream(self, name: str) -> None:
        self._tunnels.close(name)

    async def free_port(self) -> int:
        return machine.free_port()

    async def _open(self) -> None:
        machine.raise_descriptor_limit()  # The runner inherits it, and needs three for each task.
        os.umask(0o077)
        self._directory = Path(tempfile.mkdtemp(prefix="batchctl-node-"))  # The runner removes it when we exit.
        self._job_directories = JobDirectories(self._directory / "jobs")
        runner = self._add_runner(None, self._runner_lock)
        await runner.spawn()
        self._background = asyncio.gather(runner.run(), self._sweep())
        self._background.add_done_callback(lambda _: self._reply.now())

    def _add_runner(self, user: OsUser | None, lock: asyncio.Lock) -> Supervisor:
        top = self._directory
        self._runners[user] = Supervisor(
            node=self._node,
            directory=top,
            lock=lock,
            on_message=partial(self._on_runner_message, user),
            on_no_runner=partial(self._on_no_runner, user),
            answer_transfer=self._relay,
            as_user=(user, UserFiles(top / "logs", top / "users", top)) if user else None,
        )
        return self._runners[user]

    def _logs_for(self, user: OsUser | None) -> Path:
        """Also starts the user's runner. Raises OSError."""
        if user is None:
            return self._directory / "logs"
        logs = self._directory / "logs" / str(user.uid)
        if user not in self._runners:
            for directory in (self._directory, self._directory / "jobs"):
                directory.mkdir(exist_ok=True)
                directory.chmod(PASSABLE)
            give_to_user(logs, user)
            # With a lock of its own, since its user could make it hold that for ever.
            self._supervising.append(asyncio.create_task(self._add_runner(user, asyncio.Lock()).run()))
            self._supervising[-1].add_done_callback(lambda _: self._reply.now())
        return logs

    def _runner_of(self, attempt_id: str) -> Supervisor:
        attempt = self._attempts.get(attempt_id)
        return self._runners[attempt.user if attempt else None]

    def _execute(self, message: ToAgent) -> None:
        if message["type"] == "assign":
            self._begin(message)
        elif message["type"] == "relayed":
            self._on_answer(message["number"], message["message"])
        elif message["type"] == "acknowledge":
            self._drop(message["ids"])
        elif message["type"] == "start" or not (attempt := self._attempts.get(message["id"])):
            return
        elif message["type"] == "resume":
            attempt.resume(message["offset"])
            self._subscribed.add(attempt.id)
            self._mark_changed(attempt.id)
        elif message["type"] == "forget":
            attempt.is_forgotten = True
            self._runners[attempt.user].send(protocol.Stop(type="stop", id=attempt.id))
            if attempt.ended:
                self._drop([attempt.id])
        else:
            self._runners[attempt.user].send(message)

    async def _relay(self, message: Message, os_user: str | None) -> Message:
        """Passes a request of the runner's transfers to the server, and returns the answer."""
        number = next(self._relay_numbers)
        answer = self._relayed[number] = asyncio.Future[Message]()
        self._unsent_requests.append(Relayed(type="relayed", number=number, message=message, os_user=os_user))
        self._reply.now()
        return await answer

    def _on_answer(self, number: int, message: Message) -> None:
        if (answer := self._relayed.pop(number, None)) and not answer.done():
            answer.set_result(message)

    def _begin(self, assign: Assign) -> None:
        """Gives the attempts this node's paths, and sends them to the runner of their OS user."""
        start = assign["start"]
        first = start["assignments"][0]
        launch = self._job_directories.add_to(start["launch"], first["id"].partition(".")[0])
        if not first["is_for_worker"]:
            launch = workdirs.for_this_node(launch)
        problem = workdirs.check_output_dir(launch)
        worker = self._attempts.get(first["slot"]) if first["is_for_worker"] else None
        try:
            user = worker.user if worker else os_users.other(launch.get("os_user"))  # Its groups may have changed.
            logs = self._logs_for(user)
        except (WrongState, OSError) as error:
            user, logs = None, self._logs_for(None)
            problem = f"cannot run jobs as {launch.get('os_user')}: {why_not_as_user(error)}"
        for assignment in start["assignments"]:
            attempt_id = assignment["id"]
            assignment["log"] = f"{logs}/{attempt_id}.log"
            self._attempts[attempt_id] = NodeAttempt(attempt_id, assignment["log"], assign["room"], user)
            self._subscribed.add(attempt_id)
            self._reply.on_arrival(attempt_id, assignment["slot"])
            if problem:
                self._on_report(failed_outright(attempt_id, "could_not_start", f"the node {self._node} {problem}"))
        if not problem:
            self._runners[user].send(start | {"launch": launch})

    def _drop(self, attempt_ids: list[str]) -> None:
        """Deletes all that the node keeps of the attempts."""
        by_runner = defaultdict(list)
        for attempt_id in attempt_ids:
            by_runner[self._runner_of(attempt_id)].append(attempt_id)
            self._subscribed.discard(attempt_id)
            self._changed.pop(attempt_id, None)
            if attempt := self._attempts.pop(attempt_id, None):
                attempt.remove_files()
        for runner, ids in by_runner.items():
            runner.send(protocol.Acknowledge(type="acknowledge", ids=ids))

    def _collect_unsent(self) -> list[FromAgent]:
        """Takes the messages for one reply to `receive`."""
        unsent = [*self._unstarted, *self._unsent_requests]
        self._unstarted.clear()
        self._unsent_requests.clear()
        size = 0
        for attempt_id in list(self._changed):
            attempt = self._attempts[attempt_id]
            del self._changed[attempt_id]
            for message in attempt.unsent():
                unsent.append(message)
                size += len(message.get("data", b""))  # type: ignore[arg-type]
                if size >= _REPLY_SIZE:
                    self._changed[attempt_id] = None  # At the back, so that a loud task holds up no other.
                    self._reply.now()
                    return unsent
            if not attempt.ended:
                watch = protocol.WatchLog(type="watch_log", id=attempt_id, size=attempt.offset)
                self._runners[attempt.user].send(watch)
        return unsent

    def _mark_changed(self, attempt_id: str) -> None:
        if attempt_id in self._subscribed:
            self._changed[attempt_id] = None
            self._reply.soon()

    def _on_report(self, report: protocol.Progress) -> None:
        if attempt := self._attempts.get(report["id"]):
            attempt.add_report(report)
            self._mark_changed(attempt.id)
            if attempt.ended:
                self._reply.on_end(attempt.id)
            elif report["type"] in ("at_barrier", "probed"):
                self._reply.now()
            if attempt.ended and attempt.is_forgotten:
                self._drop([attempt.id])

    def _requeue(self, attempt_id: str) -> None:
        self._drop([attempt_id])
        self._unstarted.append(protocol.Unstarted(type="unstarted", id=attempt_id))
        self._reply.on_end(attempt_id)
        self._reply.now()

    def _on_runner_message(self, user: OsUser | None, message: protocol.FromRunner) -> None:
        if message["type"] == "hello" or self._runner_of(message["id"]) is not self._runners[user]:
            return  # A runner is believed only about its own attempts.
        if message["type"] == "log_grew":
            self._mark_changed(message["id"])
        elif message["type"] == "unstarted":
            self._requeue(message["id"])
        else:
            self._on_report(message)

    def _on_no_runner(self, user: OsUser | None, failure: protocol.Failure | None) -> None:
        for attempt in [attempt for attempt in self._attempts.values() if not attempt.ended and attempt.user == user]:
            if failure:
                self._on_report(failed_outright(attempt.id, failure["kind"], failure["message"]))
            else:
                self._requeue(attempt.id)

    async def _sweep(self) -> None:
        while True:
            await asyncio.sleep(_SWEEP_EVERY)
            for runner in self._runners.values():
                runner.send(protocol.Acknowledge(type="acknowledge", ids=[], erase=True))
            await self._job_directories.sweep(lambda: (attempt_id.partition(".")[0] for attempt_id in self._attempts))
