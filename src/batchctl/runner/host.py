"""What the attempts of one runner share."""

from typing import NamedTuple

from batchctl.runner.artifacts.siblings import Siblings
from batchctl.runner.backlog import LONGEST_REPORT_DELAY, Backlog
from batchctl.runner.cgroup import Subtree
from batchctl.runner.channels import REPORT_DELAY, ServerLink
from batchctl.runner.journal import Journal
from batchctl.runner.memory import SamplingBudget
from batchctl.runner.outputs.publisher import Publishers
from batchctl.runner.process_tree import ProcessTrees
from batchctl.runner.protocol import Started
from batchctl.runner.reactor import Reactor
from batchctl.runner.scripts import Scripts
from batchctl.runner.spawn import Spawner


class Host(NamedTuple):
    reactor: Reactor  # the attempt's own
    name: str
    directory: str
    socket_directory: int  # a descriptor, as the runner's user may be unable to follow its path
    journal: Journal
    backlog: Backlog
    process_trees: ProcessTrees
    spawner: Spawner
    scripts: Scripts
    subtree: Subtree | None
    sampling: SamplingBudget
    publishers: Publishers
    siblings: Siblings
    link: ServerLink

    def with_reactor(self, reactor: Reactor) -> "Host":
        return Host(reactor, *self[1:])  # `_replace` takes several times as long.

    def report_start(self, started: Started, slot: str) -> None:
        self.link.send(started, LONGEST_REPORT_DELAY if self.backlog.behind(slot) else REPORT_DELAY)
