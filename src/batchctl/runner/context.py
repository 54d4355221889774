"""What the attempts of one runner share."""

from typing import NamedTuple

from batchctl.runner.artifacts.siblings import Siblings
from batchctl.runner.event_loop import Reactor
from batchctl.runner.ipc.channels import REPORT_DELAY, ServerLink
from batchctl.runner.journal import Journal
from batchctl.runner.outputs.publisher import Publishers
from batchctl.runner.processes.cgroup import Subtree
from batchctl.runner.processes.memory import SamplingBudget
from batchctl.runner.processes.process_tree import ProcessTrees
from batchctl.runner.processes.scripts import Scripts
from batchctl.runner.processes.spawn import Spawner
from batchctl.runner.protocol import Launch, Started
from batchctl.runner.slots import LONGEST_REPORT_DELAY, SlotQueues


class Directories(NamedTuple):
    """Where a runner works. One of another OS user cannot enter the server's home, and so goes through descriptors."""

    own: str  # has its journal, scripts and sandboxes
    sockets: int  # a descriptor of the directory that has its sockets
    logs: str = ""  # the path by which the server names the logs, if the runner cannot follow it
    logs_by_descriptor: str = ""

    def reachable(self, log: str) -> str:
        """The path by which the runner and its forks can open that log."""
        return log.replace(self.logs, self.logs_by_descriptor, 1) if self.logs else log


class Context(NamedTuple):
    reactor: Reactor  # the attempt's own
    runner_name: str
    directories: Directories
    link: ServerLink
    journal: Journal
    slots: SlotQueues
    process_trees: ProcessTrees
    spawner: Spawner
    scripts: Scripts
    cgroups: Subtree | None
    sampling: SamplingBudget
    publishers: Publishers
    siblings: Siblings

    def with_reactor(self, reactor: Reactor) -> "Context":
        return Context(reactor, *self[1:])  # `_replace` takes several times as long.

    def report_start(self, started: Started, slot: str, launch: Launch) -> None:
        """The report is delayed to share a commit with the result. In a slot of short tasks it may join the result."""
        if not self.slots.waiting_ids(slot):
            self.link.send(started, REPORT_DELAY)
        elif launch["output_dir"] or launch.get("transfer"):  # Its result may come after the next task's start.
            self.link.send(started, LONGEST_REPORT_DELAY)
        else:
            self.link.send_start(started, LONGEST_REPORT_DELAY)
