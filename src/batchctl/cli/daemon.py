"""`python -m batchctl.cli.daemon HOME`: the server that a client starts. See `batchctl.client.autostart`.

Until it is ready, its stderr is the client's pipe. Then it is the home's log, which tells the client so.
"""

import os
import resource
import signal
import sys


def main() -> None:
    # Before gRPC is loaded, which does not survive a fork. The client is left with no child to reap.
    if os.fork():
        os._exit(0)
    signal.pthread_sigmask(signal.SIG_SETMASK, [])
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    for limit in (resource.RLIMIT_AS, resource.RLIMIT_CPU, resource.RLIMIT_DATA, resource.RLIMIT_FSIZE):
        hard = resource.getrlimit(limit)[1]
        resource.setrlimit(limit, (hard, hard))

    from batchctl.cli.serving import serve_on_demand

    serve_on_demand(sys.argv[1], dispatch="--no-dispatch" not in sys.argv[2:])


if __name__ == "__main__":
    main()
