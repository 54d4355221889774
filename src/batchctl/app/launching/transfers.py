"""Decides what has to be fetched and stored for a job's attempts. `runner.transfers` does it."""

from importlib.util import find_spec

from batchctl import buckets
from batchctl.app.config.settings import Settings
from batchctl.app.launching import sandboxes
from batchctl.app.principals import account_of, own_user
from batchctl.buckets import BucketError, credentials
from batchctl.buckets.bucket import NEEDS_THE_EXTRA
from batchctl.buckets.credentials import Access, Scope
from batchctl.core.model.principal import Owned
from batchctl.errors import Invalid, quoted
from batchctl.runner.files import lies_in
from batchctl.runner.launch_options import Transfer
from batchctl.runner.protocol import Launch
from batchctl.spec.spec import JobSpec, Submission


def plan(spec: JobSpec, launch: Launch, settings: Settings) -> Transfer | None:
    """None if every path is used in place. The caller sets `directory`."""
    workdir = _workdir_source(spec)
    source = _input_source(spec, settings)
    sink = _output_sink(spec, launch, settings)
    if not (workdir or source or sink):
        return None
    cache_size = settings.node_cache_size if settings.engine == "ray" else 0
    return Transfer(
        directory="", workdir=workdir, source=source, sink=sink, is_remote=False, cache="", cache_size=cache_size
    )


def _workdir_source(spec: JobSpec) -> str:
    if spec.workdir_tree:
        return "upload"
    return "snapshot" if spec.snapshot else ""


def _input_source(spec: JobSpec, settings: Settings) -> str:
    if buckets.is_url(spec.input_root):
        return "objects"
    if spec.input_tree:
        return "blobs"
    if spec.inputs and _may_be_absent_on_nodes(spec.input_root or "/", settings):
        return "server"
    return ""


def _output_sink(spec: JobSpec, launch: Launch, settings: Settings) -> str:
    output_dir = launch["output_dir"]
    if buckets.is_url(output_dir):
        return "objects"
    if spec.store_outputs:
        return "blobs"
    sandbox = launch.get("sandbox")
    is_in_a_volume = sandbox and any(lies_in(volume["source"], output_dir) for volume in sandbox["volumes"])
    if output_dir and not is_in_a_volume and _may_be_absent_on_nodes(output_dir, settings):
        return "server"
    return ""


def _may_be_absent_on_nodes(path: str, settings: Settings) -> bool:
    return bool(settings.ray_address) and not any(lies_in(shared, path) for shared in settings.shared_paths)


def bucket_urls(spec: JobSpec, settings: Settings) -> dict[str, str]:
    """The URLs that the job reaches with its own credentials, by the field that names each."""
    paths = {"input_root": spec.input_root, "each_file": spec.each_file, "output_dir": spec.output_dir}
    for index, volume in enumerate(spec.volumes):
        if settings.volumes_and_secrets.is_downloaded(volume):
            paths[f"volumes[{index}]"] = volume.source
    return {field: path for field, path in paths.items() if buckets.is_url(path)}


def bucket_access(submission: Submission, owner: Owned, settings: Settings) -> Access:
    """Where the job's credentials for buckets may be looked for, which is never the server's environment.

    Raises Invalid if it names a secret that its owner may not use.
    """
    settings.volumes_and_secrets.check_grants(submission.spec, owner.os_user)
    spec = sandboxes.with_secrets(submission.spec, settings.volumes_and_secrets)
    server_user = own_user().user
    scope: Scope
    if owner.os_user not in (None, server_user):
        scope = "files"
    elif owner.user == server_user:
        scope = "machine"
    else:
        scope = "variables"
    minimal = {"HOME": account_of(owner.os_user).directory, "PATH": settings.task_path}
    inherited = submission.inheritance.env if submission.inheritance else minimal
    return Access(env=inherited | spec.env | spec.secrets, scope=scope)


def check_buckets(submission: Submission, owner: Owned, settings: Settings) -> None:
    """Refuses a job of which every task would fail. The server cannot see into another user's files, or a node's."""
    for field, url in bucket_urls(submission.spec, settings).items():
        access = bucket_access(submission, owner, settings)
        is_here = settings.engine != "ray"
        try:
            if is_here and not find_spec("obstore"):
                raise BucketError(f"on the server, {NEEDS_THE_EXTRA}")
            if access["scope"] == "variables" or (access["scope"] == "machine" and is_here):
                credentials.options_for(url.partition(":")[0], access)
        except BucketError as error:
            problem = f"cannot reach {quoted(url)}: {error}."
            if field.startswith("volumes"):
                problem += f" Or let a directory stand for it. {settings.volumes_and_secrets.how_to_map(url)}"
            raise Invalid("" if field == "input_root" else field, problem) from None
