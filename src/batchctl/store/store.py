"""Opens a database for one server."""

from pathlib import Path

from sqlalchemy.exc import DBAPIError

from batchctl.store import connections, schema
from batchctl.store.reader import Reader
from batchctl.store.writer import Writer

# What any read or write can raise. Its `orig` is SQLite's own error.
StoreError = DBAPIError


class Store:
    def __init__(self, path: Path) -> None:
        """Raises CannotServe, with the file untouched, if it is damaged or too new."""
        schema.prepare(path)
        try:
            self.writer = Writer(connections.for_writing(path))
        except StoreError as error:
            raise schema.damaged(path, error.orig) from error
        self.reader = Reader(connections.for_reading(path))

    def close(self) -> None:
        self.reader.close()
        self.writer.close()
