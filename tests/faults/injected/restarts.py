"""Loading takes most of a server's start. So one process loads, serves nothing, and forks each server in turn."""

import os
import runpy
from pathlib import Path

from batchctl.runner import linux

_FORKS = Path(__file__).parents[2] / "harness/forks.py"  # The harness is not on a server's path.


def fork_on_request():
    """Returns in a new process for each byte on stdin, and reports on stderr when that begins and ends."""
    runpy.run_path(_FORKS)["load_server"]()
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
