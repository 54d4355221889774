"""Loading takes most of a server's start. So one process loads, serves nothing, and forks each server in turn."""

import gc
import importlib
import os
import tempfile
from contextlib import closing
from pathlib import Path

from batchctl.runner import linux


def fork_on_request():
    """Returns in a new process for each byte on stdin, and reports on stderr when that begins and ends."""
    gc.disable()
    for module in ("batchctl.cli.main", "batchctl.cli.commands.serve", "batchctl.server.process"):
        importlib.import_module(module)
    _warm_up()
    linux.become_subreaper()  # So all that any server has started stays below this process.
    pid = None
    while os.read(0, 1):
        if pid:
            os.waitpid(pid, 0)  # Only now, so that its pid is not reused while the rig may signal it.
        if not (pid := os.fork()):
            os.write(2, b"rig: began %d\n" % os.getpid())
            return
        while (ended := os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOWAIT)).si_pid != pid:
            os.waitpid(ended.si_pid, 0)
        os.write(2, b"rig: ended %d\n" % ended.si_status)
    os._exit(0)


def _warm_up():
    """Compiling SQL would be much of what a short-lived server does."""
    prepared, store = (importlib.import_module(f"batchctl.store.{name}") for name in ("prepared", "store"))
    with tempfile.TemporaryDirectory() as directory, closing(store.Store(Path(directory, "db"))) as database:
        database.reader.live_records()
    for query in gc.get_objects():
        if type(query) is prepared.Query:
            assert query._compiled
