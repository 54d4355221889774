"""What the attempts of one runner share."""

from dataclasses import dataclass

from batchctl.runner.cgroup import Subtree
from batchctl.runner.family import Families
from batchctl.runner.journal import Journal
from batchctl.runner.link import ServerLink
from batchctl.runner.reactor import Reactor
from batchctl.runner.spawn import Spawner


@dataclass(frozen=True, slots=True)
class Host:
    name: str
    directory: str
    reactor: Reactor
    journal: Journal
    families: Families
    spawner: Spawner
    subtree: Subtree | None
    link: ServerLink
