"""Tells the errors that pass, when the machine has descriptors, memory or disk again, from faults of ours."""

from batchctl.core.errors import Unavailable
from batchctl.runner.spawn import SHORTAGES
from batchctl.store.store import StoreError

_OF_SQLITE = ("SQLITE_BUSY", "SQLITE_CANTOPEN", "SQLITE_FULL", "SQLITE_IOERR", "SQLITE_NOMEM")


def refusal_for(error: Exception) -> Unavailable | None:
    if isinstance(error, OSError) and error.errno in SHORTAGES:
        cause = error.strerror
    elif isinstance(error, StoreError) and getattr(error.orig, "sqlite_errorname", "").startswith(_OF_SQLITE):
        cause = str(error.orig)
    else:
        return None
    return Unavailable(f"the server cannot do that just now ({cause}). Try again.")
