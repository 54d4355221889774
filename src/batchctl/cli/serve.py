"""`serve`."""

import signal
from typing import Annotated

from typer import Option

from batchctl.cli import parsing
from batchctl.home import Home


def serve(
    home: Annotated[str | None, Option("--home", metavar="DIR", help="Default: $BATCHCTL_HOME.")] = None,
    listen: Annotated[
        str, Option("--listen", metavar="HOST:PORT", help="A loopback address. Port 0 takes a free one.")
    ] = "127.0.0.1:50051",
    cpus: Annotated[
        float | None, Option("--cpus", parser=parsing.cpus, metavar="N", help="Default: all that it may use.")
    ] = None,
    queue_within: Annotated[
        float | None,
        Option("--queue-within", parser=parsing.duration, metavar="D", help="From AddJob to QueueJob. Default: 1h."),
    ] = None,
) -> None:
    """Run the server in the foreground. Servers that start on demand later get the same settings."""
    from batchctl.cli.serving import serve_in_foreground

    signal.signal(signal.SIGPIPE, signal.SIG_IGN)
    serve_in_foreground(Home.locate(home), listen, cpus, queue_within)
