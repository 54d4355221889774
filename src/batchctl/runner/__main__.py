"""`python -m batchctl.runner DIRECTORY FD`: runs on the listening socket FD, with its journal in DIRECTORY."""

import os
import signal
import socket
import sys

from batchctl.runner import linux
from batchctl.runner.runner import Runner


def main() -> None:
    directory, listener = sys.argv[1], socket.socket(fileno=int(sys.argv[2]))
    listener.set_inheritable(False)
    os.umask(0o077)
    linux.become_subreaper()
    # We take on each submitter's limits for an instant, and may have used more CPU time than they allow.
    signal.signal(signal.SIGXCPU, signal.SIG_IGN)
    linux.give_up_oom_protection()
    Runner(directory, listener).run()


if __name__ == "__main__":
    main()
