"""`python -m batchctl.runner DIRECTORY FD [SCRATCH]`: runs on the listening socket FD, with its journal in DIRECTORY.

A Ray node passes SCRATCH. When its connection closes, the runner ends its attempts and removes that directory.
If DIRECTORY names a user, the runner gives up root before it reads its first message.
"""

import fcntl
import gc
import json
import os
import signal
import socket
import sys
from pathlib import Path

from batchctl import os_users
from batchctl.buckets import bucket
from batchctl.runner import linux, protocol
from batchctl.runner.context import Directories
from batchctl.runner.files import remove_tree
from batchctl.runner.processes import cgroup, proc
from batchctl.runner.runner import Runner


def main() -> None:
    directory = sys.argv[1]
    listener = socket.socket(fileno=_renumbered(int(sys.argv[2])))
    scratch = sys.argv[3] if len(sys.argv) > 3 else None
    if scratch and os.fork():  # Ray kills the children of a worker that exits, and the runner must outlive it.
        os._exit(0)
    os.umask(0o077)
    linux.become_subreaper()
    proc.unmark_forks()
    _reset_signals()
    linux.give_up_oom_protection()
    directories = Directories(own=directory, sockets=_open_directory(directory))
    if os.path.exists(record := f"{directory}/{protocol.USER}"):
        with open(record) as file:
            directories = _become_user(json.load(file), directories.sockets)
    runner = Runner(directories, listener, ends_with_server=bool(scratch))
    gc.freeze()
    if runner.run() and scratch:
        remove_tree(scratch)


def _open_directory(path: str) -> int:
    return _renumbered(os.open(path, os.O_RDONLY | os.O_DIRECTORY))


def _renumbered(fd: int) -> int:
    """Moves the descriptor to a number above WORKER_FD, which the runner takes for itself."""
    try:
        return fcntl.fcntl(fd, fcntl.F_DUPFD_CLOEXEC, protocol.WORKER_FD + 1)
    finally:
        os.close(fd)


def _become_user(record: protocol.UserRecord, sockets: int) -> Directories:
    """Gives up root. No module can be imported afterwards, as the user may be unable to read Python's directories."""
    user = os_users.from_list(record["user"])
    logs = _open_directory(record["logs"])
    os.chdir("/")
    cgroup.hand_over(user.name, user.uid, user.gid)
    libraries = [Path(entry).resolve() for entry in sys.path if os.path.isdir(entry)]
    if any(not path.stat().st_mode & 0o001 for library in libraries for path in (library, *library.parents)):
        bucket.preload()
    os_users.become(user)
    linux.become_dumpable()
    os.environ.update(HOME=user.directory, USER=user.name, LOGNAME=user.name)
    return Directories(record["files"], sockets, record["logs"], f"/proc/{os.getpid()}/fd/{logs}")


def _reset_signals() -> None:
    """A task would inherit every signal that we block or ignore, as under `nohup`. It inherits no handler."""
    signal.pthread_sigmask(signal.SIG_SETMASK, ())
    ignored = {number for number in signal.valid_signals() if signal.getsignal(number) is signal.SIG_IGN}
    # SIGXCPU comes when we take on the limits of a submitter who allows less CPU time than we have used.
    for number in (ignored | {signal.SIGXCPU}) - {signal.SIGPIPE, signal.SIGXFSZ}:  # `spawn` resets those two.
        signal.signal(number, lambda *_: None)


if __name__ == "__main__":
    main()
