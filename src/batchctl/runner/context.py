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
from batchctl.runner.protocol import Started
from batchctl.runner.slots import LONGEST_REPORT_DELAY, SlotQueues


class Context(NamedTuple):
    reactor: Reactor  # the attempt's own
    name: str
    directory: str
    socket_directory: int  # a descriptor, as the runner's user may be unable to follow its path
    journal: Journal
    backlog: SlotQueues
    process_trees: ProcessTrees
    spawner: Spawner
    scripts: Scripts
    subtree: Subtree | None
    sampling: SamplingBudget
    publishers: Publishers
    siblings: Siblings
    link: ServerLink

    def with_reactor(self, reactor: Reactor) -> "Context":
        return Context(reactor, *self[1:])  # `_replace` takes several times as long.

    def report_start(self, started: Started, slot: str) -> None:
        self.link.send(started, LONGEST_REPORT_DELAY if self.backlog.behind(slot) else REPORT_DELAY)
