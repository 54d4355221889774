"""`workdir`, `file_mounts` and `volumes`."""

import os
import re
from dataclasses import replace

from batchctl.jobfiles.job import Given, Job
from batchctl.jobfiles.nodes import Fields, Node, required
from batchctl.ostext import from_wire, to_wire

_VARIABLE = re.compile(r"\$(?:\{([A-Za-z_]\w*)\}|([A-Za-z_]\w*))", re.ASCII)
_STORAGE_CLOUD = ("persistent", "type", "_is_sky_managed", "_force_delete")
_STORAGE_KEYS = ("name", "source", "store", "mode", "config", "_bucket_sub_path", *_STORAGE_CLOUD)
_DISK_CLOUD = ("disk_size", "disk_tier", "auto_delete", "storage_type")
_SCHEMES = {"gcs": "gs", "s3": "s3", "r2": "r2", "ibm": "cos"}
_COPIES = {"MOUNT": False, "MOUNT_CACHED": False, "COPY": True}


def read(job: Job, fields: Fields, given: Given) -> None:
    def filled(node: Node) -> Node:
        """With the task's variables put in, in keys too."""
        match node.value:
            case str():
                return replace(node, value=_fill(node.value, node, job, given))
            case list():
                return replace(node, value=list(map(filled, node.items())))
            case dict():
                return replace(
                    node, value={_fill(k, one, job, given): filled(one) for k, one in node.entries().items()}
                )
        return node

    if workdir := fields.get("workdir"):
        if workdir.is_mapping:
            raise workdir.refusal("batchctl clones no repository. Clone it, and name its directory here.")
        job.spec.workdir = _local(job.take("workdir", filled(workdir)).text())
    for path, node in filled(fields.get("file_mounts", Node({}))).entries().items():
        if node.is_mapping:
            _read_storage(job, path, node)
        else:
            _add(job, node, _source(job, node), path, copy=True)
    for path, node in filled(fields.get("volumes", Node({}))).entries().items():
        _read_volume(job, path, node)


def read_disk(job: Job, node: Node) -> None:
    """An entry of `resources.volumes`."""
    fields = node.fields(("path", "name", "attach_mode", *_DISK_CLOUD))
    job.ignore(*map(fields.get, _DISK_CLOUD))
    source = f"disk://{fields['name'].text()}" if "name" in fields else ""
    read_only = fields.get("attach_mode", Node("")).text().lower() == "read_only"
    _add(job, node, source, required(node, fields, "path").text(), read_only=read_only)


def _fill(text: str, node: Node, job: Job, given: Given) -> str:
    def value(match: re.Match[str]) -> str:
        name = match[1] or match[2]
        if name not in given.env and (name in job.spec.secrets or name in given.secrets):
            raise node.refusal(f"uses the secret {name}, which would be shown as part of a path. Give it with --env.")
        return given.env.get(name, from_wire(job.spec.env.get(name, match[0])))

    return _VARIABLE.sub(value, text)


def _read_storage(job: Job, path: str, node: Node) -> None:
    fields = node.fields(_STORAGE_KEYS)
    job.ignore(*map(fields.get, _STORAGE_CLOUD))
    how = {"copy": fields.get("mode", Node("MOUNT")).choice(_COPIES), "read_only": _is_read_only(job, fields)}
    if source := fields.get("source"):
        job.ignore(fields.get("name"), fields.get("store"), fields.get("_bucket_sub_path"))
        for item in source.items():
            found = _source(job, item)
            below = os.path.join(path, os.path.basename(found)) if isinstance(source.value, list) else path
            _add(job, item, found, below, **how)
    elif name := fields.get("name"):
        scheme = _SCHEMES.get(fields.get("store", Node("")).text().lower(), "bucket")
        _add(job, node, _below(f"{scheme}://{job.literal(name)}", fields.get("_bucket_sub_path")), path, **how)
    else:
        raise node.entries().get("name", node).refusal("names no bucket. Give a bucket's name, or a source.")


def _is_read_only(job: Job, storage: Fields) -> bool:
    is_read_only = False
    for node in storage.get("config", Node({})).entries().values():
        settings = node.entries() if node.is_mapping else {"": node}
        is_read_only |= settings.pop("read_only", Node("false")).flag()
        job.ignore(*settings.values())
    return is_read_only


def _read_volume(job: Job, path: str, node: Node) -> None:
    if not node.is_mapping:
        _add(job, node, f"disk://{job.literal(node)}", path)
        return
    fields = node.fields(("name", "sub_path", "size", "type", "labels", "config"))
    job.ignore(*map(fields.get, ("size", "type", "labels", "config")))
    source = _below(f"disk://{job.literal(fields['name'])}", fields.get("sub_path")) if "name" in fields else ""
    _add(job, node, source, path)


def _add(job: Job, node: Node, source: str, path: str, *, copy: bool = False, read_only: bool = False) -> None:
    job.take(f"volumes[{len(job.spec.volumes)}]", node)
    job.spec.volumes.add(source=source, mount_path=to_wire(path), copy=copy, read_only=read_only)


def _below(source: str, sub_path: Node | None) -> str:
    return f"{source}/{sub_path.text().strip('/')}" if sub_path else source


def _source(job: Job, node: Node) -> str:
    text = job.literal(node)
    return text if "://" in text else _local(text)


def _local(path: str) -> str:
    """SkyPilot means a path of the submitter, so no server may start it from a directory of its own."""
    return path if "\0" in path else to_wire(os.path.abspath(os.path.expanduser(from_wire(path))))
