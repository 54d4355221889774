"""`python -m batchctl.runner DIRECTORY FD [SCRATCH]`: runs on the listening socket FD, with its journal in DIRECTORY.

With SCRATCH it is bound to whoever started it. When they go, it ends its attempts and removes that directory.
"""

import gc
import os
import shutil
import signal
import socket
import sys

from batchctl.runner import linux
from batchctl.runner.runner import Runner


def main() -> None:
    directory, listener = sys.argv[1], socket.socket(fileno=int(sys.argv[2]))
    listener.set_inheritable(False)
    scratch = sys.argv[3] if len(sys.argv) > 3 else None
    if scratch and os.fork():  # Ray kills the children of a worker that goes, and we must outlast it.
        os._exit(0)
    os.umask(0o077)
    linux.become_subreaper()
    # We take on each submitter's limits for an instant, and may have used more CPU time than they allow.
    signal.signal(signal.SIGXCPU, signal.SIG_IGN)
    linux.give_up_oom_protection()
    runner = Runner(directory, listener, is_bound=bool(scratch))
    gc.freeze()
    if runner.run() and scratch:
        shutil.rmtree(scratch, ignore_errors=True)


if __name__ == "__main__":
    main()
