"""Holds an attempt back until its files are there, and its result until its output is stored.

An attempt that waits for its files is still queued, and not in the journal. So it can be recalled, and after a
crash it counts as unstarted. One whose output is on its way has no result in the journal, and so would count as lost.
"""

import itertools
import json
import os
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import partial

from batchctl.runner.errors import SHORTAGE_DELAY, CannotStart
from batchctl.runner.event_loop import Reactor, Timer
from batchctl.runner.ipc import json_lines
from batchctl.runner.ipc.channels import Fork
from batchctl.runner.processes.process_tree import ProcessTrees
from batchctl.runner.protocol import Ended, Failure
from batchctl.runner.slots import LONGEST_REPORT_DELAY, SlotQueues, Work
from batchctl.runner.transfers import process
from batchctl.runner.transfers.process import Answer, Kind, Request
from batchctl.runner.transfers.relocation import relocated

# How far a slot fetches ahead, in attempts and in bytes of their inputs. Too low makes short tasks wait for a distant
# source. Too high fills the node's disk.
_LEAST_FETCHES_A_SLOT, _MOST_FETCHES_A_SLOT = 2, 64
_BYTES_A_SLOT = 64 * 1024**2
# Too low, and the process ends between two tasks, with the input that it has fetched ahead.
_IDLE_TIMEOUT = 0.5
# How long a stopped attempt waits for a request that hangs. Too low, and its output may appear after it has ended.
_STOP_TIMEOUT = 1.0
_DIED = "the process that transfers its files died"


@dataclass(slots=True)
class _Tracked:
    """An attempt with transfers, from the request for its files until its output is stored."""

    name: str  # by which the job's process knows it
    work: Work
    asked: str = ""  # the request that has no answer yet
    fetched: Answer | None = None
    result: Ended | None = None
    is_stopped: bool = False


class Transfers:
    def __init__(
        self,
        reactor: Reactor,
        process_trees: ProcessTrees,
        slots: SlotQueues,
        runner_directory: int,
        on_result: Callable[[Ended, float], None],
    ) -> None:
        self.reactor = reactor
        self.process_trees = process_trees
        self.runner_directory = runner_directory
        self.by_job: dict[str, _Process] = {}
        self._slots = slots
        self._on_result = on_result
        self._attempts: dict[str, _Tracked] = {}
        self._storing: dict[str, set[str]] = {}  # the attempts by their slot
        self._results_of_workers: dict[str, Ended] = {}  # that wait for those of their tasks
        self._names = map(f"{os.urandom(4).hex()}-{{}}".format, itertools.count())

    def __bool__(self) -> bool:
        return bool(self._storing)

    def fetched(self, work: Work) -> Work | None:
        """The work with its paths on this node. Until they are there, its slot pauses. Raises CannotStart."""
        self._fetch_for_slot(work)
        if (answer := self._attempts[work.assignment["id"]].fetched) is None:
            self._slots.pause(work.assignment["slot"])
            return None
        if "problem" in answer:
            raise CannotStart(answer["problem"])
        return _with_paths(work, answer)

    def _fetch_for_slot(self, first: Work) -> None:
        """Asks for the files of a slot's first attempt, and of the next few."""
        waiting = self._slots.waiting_work(first.assignment["slot"])
        running = self.by_job.get(_job_of(first))
        upcoming = list(itertools.islice(waiting, running.fetches_a_slot if running else _LEAST_FETCHES_A_SLOT))
        # It asks again only when half of them have begun, so that the requests go in batches.
        if self._is_tracked(first) and self._is_tracked(upcoming[len(upcoming) // 2]):
            return
        for work in upcoming:
            if work.launch.get("transfer") and not self._is_tracked(work):
                if len(waiting) > 1:  # The slot's next inputs are known, so the server's guess would be a waste.
                    work.assignment.pop("upcoming_input", None)
                tracked = self._attempts[work.assignment["id"]] = _Tracked(next(self._names), work)
                self._ask(tracked, "fetch")

    def holds_back(self, result: Ended) -> bool:
        """Whether the result must wait for transfers. If so, it goes to `on_result` when they are done."""
        if tracked := self._attempts.get(result["id"]):
            self._hold(tracked, result, "discard" if result["failure"] or result["stopped"] else "store")
        elif result["id"] in self._storing:
            self._results_of_workers[result["id"]] = result
        else:
            return False
        return True

    def holds_back_for_check(self, worker_id: str, result: Ended) -> bool:
        """Whether the result of a pool's task must wait for a check of what its worker has written on the node.

        A worker may run for months. So when it runs out of tasks, the last one gets the warning about files that the
        node will drop. That result then goes to `on_result`.
        """
        worker = self._attempts.get(worker_id)
        if not (worker and worker.fetched and "workdir" in worker.fetched) or self._slots.waiting_ids(worker_id):
            return False
        if not ((transfer := worker.work.launch["transfer"]) and transfer["is_remote"]):
            return False
        name = next(self._names)
        check_id = f"{worker_id}.{name}"
        work = worker.work._replace(assignment=worker.work.assignment | {"id": check_id, "slot": worker_id})
        self._hold(_Tracked(name, work), result, "check")
        return True

    def stop(self, attempt_id: str) -> None:
        """Cancels the storing of an attempt's output, if that is under way."""
        if (tracked := self._attempts.get(attempt_id)) and tracked.result:
            tracked.is_stopped = True
            if running := self.by_job.get(_job_of(tracked.work)):
                running.send(tracked, "cancel")
                self.reactor.after(_STOP_TIMEOUT, lambda: self.on_answer(tracked, Answer(problem="it was stopped")))

    def forget(self, attempt_id: str) -> None:
        """Deletes what was fetched for an attempt that will not begin here."""
        if tracked := self._attempts.pop(attempt_id, None):
            self._ask(tracked, "discard")

    def on_answer(self, tracked: _Tracked, answer: Answer) -> None:
        attempt_id, slot = tracked.work.assignment["id"], tracked.work.assignment["slot"]
        if self._attempts.get(attempt_id) is not tracked:
            return
        if not (result := tracked.result):
            tracked.fetched = answer
            self._slots.resume(slot)
            return
        is_check = attempt_id != result["id"]
        if "problem" in answer and not (result["failure"] or result["stopped"] or is_check):
            result["stopped"] = tracked.is_stopped
            if not tracked.is_stopped:
                result["failure"] = Failure(kind="output", message=answer["problem"], in_setup=False)
        if warnings := answer.get("warnings"):
            result["warning"] = "; ".join(filter(None, [result.get("warning"), *warnings]))
        del self._attempts[attempt_id]
        self._storing[slot].remove(attempt_id)
        if not self._storing[slot]:
            del self._storing[slot]
        # While the slot has more work, results may wait for each other and share a commit.
        self._on_result(result, LONGEST_REPORT_DELAY if self._slots.waiting_ids(slot) else 0)
        if slot not in self._storing and (of_worker := self._results_of_workers.pop(slot, None)):
            self._on_result(of_worker, 0)

    def _hold(self, tracked: _Tracked, result: Ended, kind: Kind) -> None:
        tracked.result = result
        assignment = tracked.work.assignment
        self._attempts[assignment["id"]] = tracked
        self._storing.setdefault(assignment["slot"], set()).add(assignment["id"])
        self._ask(tracked, kind)

    def _is_tracked(self, work: Work) -> bool:
        return work.assignment["id"] in self._attempts

    def _ask(self, tracked: _Tracked, kind: Kind) -> None:
        tracked.asked = kind
        try:
            running = self.by_job.get(_job_of(tracked.work)) or _Process(self, tracked)
        except OSError:  # A shortage of processes or descriptors delays the attempt, and does not fail it.
            self.reactor.after(SHORTAGE_DELAY, lambda: self._ask(tracked, kind) if tracked.asked == kind else None)
        else:
            running.send(tracked, kind)


class _Process:
    """The runner's end of one job's process."""

    def __init__(self, transfers: Transfers, first: _Tracked) -> None:
        self.fetches_a_slot = _LEAST_FETCHES_A_SLOT
        self._largest_input = 1
        self._transfers, self._job_id = transfers, _job_of(first.work)
        self._tracked: dict[str, _Tracked] = {}  # by name
        self._unsent: list[bytes] = []
        self._idle_timer: Timer | None = None
        transfer = first.work.launch["transfer"]
        assert transfer
        serve = partial(process.serve, first.work.launch, transfer)
        self._channel = Fork(transfers.reactor, serve, self._on_lines, self._on_death, transfers.runner_directory)
        transfers.process_trees.exclude(self._channel.pid)
        transfers.by_job[self._job_id] = self

    def send(self, tracked: _Tracked, kind: Kind) -> None:
        if self._idle_timer:
            self._idle_timer.cancel()
        self._tracked[tracked.name] = tracked
        if not self._unsent:
            self._transfers.reactor.after(0, self._flush)
        self._unsent.append(
            json_lines.encode(Request(type=kind, name=tracked.name, assignment=tracked.work.assignment))
        )

    def _flush(self) -> None:
        if self._unsent:
            self._channel.send(b"".join(self._unsent))
            self._unsent.clear()

    def _on_lines(self, lines: list[bytes]) -> None:
        for line in lines:
            with suppress(json.JSONDecodeError):  # It died in the middle of a line.
                answer: Answer = json.loads(line)
                self._on_answer(self._tracked[answer["name"]], answer)
        if not self._tracked:
            self._idle_timer = self._transfers.reactor.after(_IDLE_TIMEOUT, self._close)

    def _on_answer(self, tracked: _Tracked, answer: Answer) -> None:
        if answer["type"] != "fetch":
            del self._tracked[tracked.name]
        else:
            self._largest_input = max(self._largest_input, answer.get("input_size", 0))
            most = min(_BYTES_A_SLOT // self._largest_input, _MOST_FETCHES_A_SLOT)
            self.fetches_a_slot = max(min(2 * self.fetches_a_slot, most), _LEAST_FETCHES_A_SLOT)
        if answer["type"] == tracked.asked:
            tracked.asked = ""
            self._transfers.on_answer(tracked, answer)

    def _on_death(self) -> None:
        self._close()
        for tracked in [tracked for tracked in self._tracked.values() if tracked.asked]:
            self._on_answer(tracked, Answer(type=tracked.asked, problem=_DIED))

    def _close(self) -> None:
        if self._idle_timer:
            self._idle_timer.cancel()
        self._channel.close()
        self._unsent.clear()
        del self._transfers.by_job[self._job_id]


def _job_of(work: Work) -> str:
    return work.assignment["id"].partition(".")[0]


def _with_paths(work: Work, answer: Answer) -> Work:
    launch, log_limits, assignment = work
    if "workdir" in answer:
        launch = relocated(launch, answer["workdir"])
    if "input" in answer:
        assignment = assignment | {"identity": assignment["identity"] | {"BATCH_INPUT": answer["input"]}}
    # The launch keeps its own input root, by which the publisher protects the original inputs.
    if (root := answer.get("input_root")) and (plan := launch.get("sandbox")):
        launch = launch | {"sandbox": plan | {"input_root": root}}
    if "output_dir" in answer:
        launch = launch | {"output_dir": answer["output_dir"], "has_own_output_dir": True}
    return Work(launch, log_limits, assignment)
