"""What the attempts of one runner share."""

from dataclasses import dataclass

from batchctl.runner.backlog import MOST_SLACK, Backlog
from batchctl.runner.cgroup import Subtree
from batchctl.runner.family import Families
from batchctl.runner.journal import Journal
from batchctl.runner.protocol import Started
from batchctl.runner.reactor import Reactor
from batchctl.runner.server_link import LINGER, ServerLink
from batchctl.runner.spawn import Spawner


@dataclass(frozen=True, slots=True)
class Host:
    name: str
    directory: str
    reactor: Reactor
    journal: Journal
    backlog: Backlog
    families: Families
    spawner: Spawner
    subtree: Subtree | None
    link: ServerLink

    def tell_start(self, news: Started, slot: str) -> None:
        self.link.tell(news, MOST_SLACK if self.backlog.behind(slot) else LINGER)
