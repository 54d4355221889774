"""A task's buckets, NFS shares and disks."""

from collections.abc import Mapping

from batchctl.core.errors import echo
from batchctl.jobfiles.job import Job
from batchctl.jobfiles.nodes import Node, required

_SOURCES = ("gcs", "nfs", "pd", "device_name")


def read(job: Job, node: Node, disks: Mapping[str, str]) -> None:
    fields = node.fields((*_SOURCES, "mount_path", "mount_options"))
    if len(kinds := [kind for kind in _SOURCES if kind in fields]) != 1:
        raise node.refusal(f"has {len(kinds)} sources. Give one of gcs, nfs and deviceName.")
    job.take(f"volumes[{len(job.spec.volumes)}]", node)
    options = fields.get("mount_options", Node([]))
    words = {word for item in options.items() for word in item.text().replace(",", " ").split()}
    if words - {"ro", "rw", "-o"}:
        job.ignore(options)
    job.spec.volumes.add(
        source=_source(job, kinds[0], fields[kinds[0]], disks),
        mount_path=job.literal(required(node, fields, "mount_path")),
        read_only="ro" in words,
    )


def _source(job: Job, kind: str, node: Node, disks: Mapping[str, str]) -> str:
    match kind:
        case "gcs":
            path = job.literal(required(node, node.fields(("remote_path",)), "remote_path"))
            return f"gs://{path.removeprefix('gs://')}"
        case "nfs":
            fields = node.fields(("server", "remote_path"))
            server, path = (job.literal(required(node, fields, name)) for name in ("server", "remote_path"))
            return f"nfs://{server}/{path.lstrip('/')}"
        case "pd":
            fields = node.fields(("disk", "device", "existing"))
            exists = fields.get("existing", Node("false")).flag()
            return f"disk://{job.literal(required(node, fields, 'disk'))}" if exists else ""
    # A device that no policy names is attached by an instance template.
    if not node.text():
        raise node.refusal(f"is empty. Name one of the disks, such as {echo(next(iter(disks), 'data'))}.")
    return disks.get(node.text(), f"disk://{node.text()}")
