"""`serve`."""

import signal
from typing import Annotated

import typer
from typer import Option

from batchctl.cli import parsing
from batchctl.home import Home

_INT32_MAX = 2**31 - 1


def serve(
    home: Annotated[str | None, Option("--home", metavar="DIR", help="Default: $BATCHCTL_HOME.")] = None,
    listen: Annotated[
        str, Option("--listen", metavar="HOST:PORT", help="A loopback address. Port 0 takes a free one.")
    ] = "127.0.0.1:50051",
    cpus: Annotated[
        float | None, Option("--cpus", parser=parsing.cpus, metavar="N", help="Default: all that it may use.")
    ] = None,
    memory: Annotated[
        int | None, Option("--memory", parser=parsing.size, metavar="SIZE", help="Default: all that it may use.")
    ] = None,
    gpus: Annotated[
        int | None, Option("--gpus", min=0, max=1024, metavar="N", help="Only this many. Default: all that it finds.")
    ] = None,
    gpu_ids: Annotated[
        str | None, Option("--gpu-ids", metavar="A,B", help="Only these, as CUDA_VISIBLE_DEVICES names them.")
    ] = None,
    resources: Annotated[
        list[str] | None, Option("--resource", metavar="NAME=N", help="Set the total of a named resource.")
    ] = None,
    queue_within: Annotated[
        float | None,
        Option("--queue-within", parser=parsing.duration, metavar="D", help="From AddJob to QueueJob. Default: 1h."),
    ] = None,
) -> None:
    """Run the server in the foreground. Servers that start on demand later get the same settings."""
    if gpus is not None and gpu_ids is not None:
        raise typer.BadParameter("give either --gpus or --gpu-ids.")
    ids = None if gpu_ids is None else [entry.strip() for entry in gpu_ids.split(",")]
    totals = _totals(resources)

    from batchctl.cli.serving import Offer, serve_in_foreground

    signal.signal(signal.SIGPIPE, signal.SIG_IGN)
    serve_in_foreground(Home.locate(home), listen, Offer(cpus, memory, gpus, ids, totals), queue_within)


def _totals(texts: list[str] | None) -> dict[str, int]:
    totals = parsing.pairs("--resource", texts)
    for name, total in totals.items():
        if not total.isdecimal() or len(total) > 10 or int(total) > _INT32_MAX:
            raise typer.BadParameter(f"the total of {name!r} is not a whole number.", param_hint="--resource")
    return {name: int(total) for name, total in totals.items()}
