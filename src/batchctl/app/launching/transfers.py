"""Decides what has to be fetched and stored for a job's attempts. `runner.transfers` does it."""

from batchctl.app.config.settings import Settings
from batchctl.runner.files import lies_in
from batchctl.runner.protocol import Launch, Transfer
from batchctl.spec.spec import JobSpec


def plan(spec: JobSpec, launch: Launch, settings: Settings) -> Transfer | None:
    """None if every path is used in place. The caller sets `directory`."""

    def may_be_unseen(path: str) -> bool:
        return settings.engine == "ray" and not any(lies_in(shared, path) for shared in settings.shared_paths)

    workdir = "upload" if spec.workdir_tree else "snapshot" if spec.snapshot else ""
    source = "blobs" if spec.input_tree else "server" if spec.inputs and may_be_unseen(spec.input_root or "/") else ""
    output_dir, volumes = launch["output_dir"], sandbox["volumes"] if (sandbox := launch.get("sandbox")) else []
    is_on_node = any(lies_in(volume["source"], output_dir) for volume in volumes)
    is_on_server = output_dir and not is_on_node and may_be_unseen(output_dir)
    sink = "blobs" if spec.store_outputs else "server" if is_on_server else ""
    if not (workdir or source or sink):
        return None
    cache_size = settings.node_cache_size if settings.engine == "ray" else 0
    return Transfer(
        directory="", workdir=workdir, source=source, sink=sink, is_remote=False, cache="", cache_size=cache_size
    )
