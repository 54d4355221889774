"""Opens a database for one server."""

from pathlib import Path

from sqlalchemy.exc import DBAPIError

from batchctl.store import connections, schema
from batchctl.store.blobs import BlobTables
from batchctl.store.connections import ReadConnections
from batchctl.store.event_log import EventLog
from batchctl.store.exec_groups import ExecGroupTable
from batchctl.store.notifiers import NotifierTable
from batchctl.store.reader import Reader
from batchctl.store.restorer import Restorer
from batchctl.store.retention import Pruner, RetentionQueries
from batchctl.store.summary_queries import SummaryQueries
from batchctl.store.tokens import TokenTable
from batchctl.store.usage import UsageQueries
from batchctl.store.writer import Writer

# What any read or write can raise. Its `orig` is SQLite's own error.
StoreError = DBAPIError


class Store:
    """The open database, with one part for each group of queries.

    The parts that write share one connection, so a server writes only through its commit loop. Any thread may read.
    """

    def __init__(self, path: Path) -> None:
        """Raises CannotServe, with the file untouched, if it is damaged or too new."""
        schema.prepare(path)
        try:
            self.writing = connections.for_writing(path).connect()
        except StoreError as error:
            raise schema.damaged(path, error.orig) from error
        self.reading = ReadConnections(connections.for_reading(path))
        self.writer = Writer(self.writing)
        self.pruner = Pruner(self.writing)
        self.tokens = TokenTable(self.writing, self.reading)
        self.blobs = BlobTables(self.writing, self.reading)
        self.reader = Reader(self.reading)
        self.notifiers = NotifierTable(self.writing, self.reading)
        self.exec_groups = ExecGroupTable(self.writing, self.reading)
        self.events = EventLog(self.reading)
        self.retention = RetentionQueries(self.reading)
        self.restorer = Restorer(self.writing, self.reading)
        self.summaries = SummaryQueries(self.reading)
        self.usage = UsageQueries(self.reading)

    def close(self) -> None:
        self.reading.close()
        self.writing.close()
        self.writing.engine.dispose()
