"""`python -m batchctl.server.daemon HOME`: the server that a client starts. See `batchctl.client.wire.autostart`.

Its stderr is a pipe to the client until the server is ready, and then the home's log. So the client knows that the
server is ready, or has failed, when the pipe closes.
"""

import gc
import os
import resource
import signal
import sys
from contextlib import suppress

_LIMITS = {"-v": resource.RLIMIT_AS, "-t": resource.RLIMIT_CPU, "-d": resource.RLIMIT_DATA, "-f": resource.RLIMIT_FSIZE}


def main() -> None:
    # Fork, so that the client has no child to reap. gRPC does not survive a fork, so it must not be loaded yet.
    if os.fork():
        os._exit(0)
    signal.pthread_sigmask(signal.SIG_SETMASK, [])
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    inherited_limits = _reset_inherited_limits()

    gc.disable()  # While the server loads. It turns the collector on again.
    from batchctl.server.process import serve_on_demand

    serve_on_demand(sys.argv[1], dispatch="--no-dispatch" not in sys.argv[2:], inherited_limits=inherited_limits)


def _reset_inherited_limits() -> list[str]:
    """Undoes the taskset, nice and ulimit of the client's shell. Returns the names of those that need root to undo."""
    kept = []
    with suppress(OSError):
        os.sched_setaffinity(0, range(os.cpu_count() or 1))
    try:
        os.setpriority(os.PRIO_PROCESS, 0, min(os.getpriority(os.PRIO_PROCESS, 0), 0))
    except PermissionError:
        kept.append("the nice value")
    for flag, limit in _LIMITS.items():
        try:
            resource.setrlimit(limit, (resource.RLIM_INFINITY,) * 2)
        except ValueError:
            resource.setrlimit(limit, (resource.getrlimit(limit)[1],) * 2)
            kept.append(f"the hard `ulimit {flag}`")
    if resource.getrlimit(resource.RLIMIT_CPU)[1] != resource.RLIM_INFINITY:
        sys.exit("it would be killed by this shell's `ulimit -t`. Run `batchctl serve`, or use another shell.")
    return kept


if __name__ == "__main__":
    main()
