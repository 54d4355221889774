"""The command `serve`, which runs the server in this process."""

import gc
import signal
from typing import Annotated, Any

import click

from batchctl.cli.arguments import parsing
from batchctl.cli.arguments.signatures import Option, OptionGroup
from batchctl.errors import quoted
from batchctl.home import Home

HomeOption = Annotated[
    str | None, Option("--home", metavar="DIR", help="The state directory. Default: $BATCHCTL_HOME.")
]


def _setting(name: str, metavar: str, help: str) -> Option:
    """The option for a setting, whose value is checked as the server will read it."""

    def checked(text: str) -> str:
        from batchctl.app.config.sources import READERS

        try:
            READERS[name](text)
        except ValueError as error:
            raise click.BadParameter(f"{quoted(text)} {error}") from None
        return text

    return Option(f"--{name.replace('_', '-')}", parser=checked, metavar=metavar, help=help)


def _file(flag: str, help: str) -> Option:
    return Option(flag, metavar="FILE", help=help)


# The settings that have an option of their own.
_SETTINGS = {
    "listen": Annotated[
        str, _setting("listen", "HOST:PORT", "The gRPC address. Port 0 picks a free one. Default: 127.0.0.1:50051.")
    ],
    "web": Annotated[
        str, _setting("web", "HOST:PORT|off", "The dashboard's address. Default: 127.0.0.1:8551, if free.")
    ],
    "cpus": Annotated[
        float, Option("--cpus", parser=parsing.cpus, metavar="N", help="CPUs for tasks. Default: all available.")
    ],
    "memory": Annotated[
        int, Option("--memory", parser=parsing.size, metavar="SIZE", help="Memory for tasks. Default: all available.")
    ],
    "gpus": Annotated[int, parsing.count_option("--gpus", "GPUs for tasks. Default: all that are found.")],
    "gpu_ids": Annotated[str, _setting("gpu_ids", "A,B", "Use only these GPUs, named as in CUDA_VISIBLE_DEVICES.")],
    "engine": Annotated[str, _setting("engine", "local|ray", "Where tasks run. Default: local.")],
    "ray_address": Annotated[
        str, _setting("ray_address", "HOST:PORT", "The head of a Ray cluster. Default: start a local one.")
    ],
    "run_as": Annotated[
        str,
        _setting(
            "run_as", "server|submitter", "Run jobs as the server's OS user, or as their submitter, which needs root."
        ),
    ],
    "require_token": Annotated[
        bool, Option("--require-token", help="Require a token even from the server's own user.")
    ],
    "tls_cert": Annotated[str, _file("--tls-cert", "Serve TLS with this certificate.")],
    "tls_key": Annotated[str, _file("--tls-key", "The certificate's key.")],
    "tls_client_ca": Annotated[str, _file("--tls-client-ca", "Require client certificates signed by this CA.")],
    "allow_plaintext": Annotated[
        bool, Option("--allow-plaintext", help="Allow addresses other than loopback without TLS.")
    ],
    "metrics": Annotated[str, _setting("metrics", "HOST:PORT", "Serve Prometheus metrics at this address.")],
}


def serve(
    *,
    home: HomeOption = None,
    config: Annotated[str | None, _file("--config", "The settings file. Default: config.toml in the home.")] = None,
    settings: Annotated[dict[str, Any], OptionGroup(_SETTINGS)],
    resources: Annotated[
        list[str] | None, Option("--resource", metavar="NAME=N", help="Set the total of a named resource.")
    ] = None,
    service: Annotated[
        bool, Option("--service", help="Never start this home's server on demand. Implied under systemd.")
    ] = False,
    others: Annotated[
        list[str] | None, Option("--set", metavar="KEY=VALUE", help="Override any setting of the configuration file.")
    ] = None,
) -> None:
    """Run the server in the foreground. Servers that start on demand later get the same settings."""
    if "gpus" in settings and "gpu_ids" in settings:
        raise click.UsageError("give either --gpus or --gpu-ids.")
    if settings.get("memory"):
        settings["memory"] = f"{settings['memory']}B"
    flags = parsing.pairs("--set", others) | {name: str(value) for name, value in settings.items()}
    totals = {name: parsing.count(total) for name, total in parsing.pairs("--resource", resources).items()}
    gc.disable()  # While the server loads. It turns the collector on again.
    from batchctl.server.process import serve_in_foreground

    signal.signal(signal.SIGPIPE, signal.SIG_IGN)
    serve_in_foreground(Home.locate(home), config, flags, totals, service)
