"""`workdir`, `file_mounts` and `volumes`."""

import os
import re
from collections.abc import Collection, Mapping

from msgspec.structs import replace

from batchctl import units
from batchctl.errors import quoted
from batchctl.jobfiles.job import FileJob, GivenFlags
from batchctl.jobfiles.nodes import MOST_CHARACTERS, Fields, Node, required
from batchctl.wire_text import from_wire, to_wire

_VARIABLE = re.compile(r"\$(?:\{([A-Za-z_]\w*)\}|([A-Za-z_]\w*))", re.ASCII)
_STORAGE_CLOUD = ("persistent", "type", "_is_sky_managed", "_force_delete")
_STORAGE_KEYS = ("name", "source", "store", "mode", "config", "_bucket_sub_path", *_STORAGE_CLOUD)
_DISK_CLOUD = ("disk_size", "disk_tier", "auto_delete", "storage_type")
_SCHEMES = {"gcs": "gs", "s3": "s3", "r2": "r2", "ibm": "cos"}
_COPIES = {"MOUNT": False, "MOUNT_CACHED": False, "COPY": True}


def read(job: FileJob, fields: Fields, given: GivenFlags) -> None:
    variables = {name: from_wire(value) for name, value in job.spec.env.items()} | dict(given.env)
    secrets = {*job.spec.secrets, *given.secrets} - given.env.keys()

    def filled(node: Node) -> Node:
        """With the task's variables put in, in keys too."""
        match node.value:
            case str():
                return node.with_text(_fill(job, node, variables, secrets))
            case list():
                return replace(node, value=list(map(filled, node.items())))
            case dict():
                entries: Fields = {}
                for key, entry in node.entries().items():
                    if (name := _fill(job, entry.with_text(key), variables, secrets)) in entries:
                        raise entry.error(f"is {quoted(name)}, as is the key on line {entries[name].line}. Change one.")
                    entries[name] = filled(entry)
                return replace(node, value=entries)
        return node

    if workdir := fields.get("workdir"):
        if workdir.is_mapping:
            raise workdir.error("batchctl clones no repository. Clone it, and name its directory here.")
        job.spec.workdir = _local(_name(job, job.record_origin("workdir", filled(workdir))))
    if mounts := fields.get("file_mounts") or fields.get("volumes"):
        job.record_origin("volumes", mounts)
    for path, node in filled(fields.get("file_mounts", Node({}))).entries().items():
        if node.is_mapping:
            _read_storage(job, path, node)
        else:
            _add(job, node, _source(job, node), path, copy=True)
    for path, node in filled(fields.get("volumes", Node({}))).entries().items():
        _read_volume(job, path, node)


def read_disk(job: FileJob, node: Node) -> None:
    """An entry of `resources.volumes`."""
    fields = node.fields(("path", "name", "attach_mode", *_DISK_CLOUD))
    job.ignore(*map(fields.get, _DISK_CLOUD))
    source = f"disk://{_name(job, fields['name'])}" if "name" in fields else ""
    read_only = fields.get("attach_mode", Node("read_write")).choice({"read_only": True, "read_write": False})
    _add(job, node, source, required(node, fields, "path").text(), read_only=read_only)


def _fill(job: FileJob, node: Node, variables: Mapping[str, str], secrets: Collection[str]) -> str:
    text = str(node.value)
    empty: list[re.Match[str]] = []

    def value(match: re.Match[str]) -> str:
        name = match[1] or match[2]
        if name in secrets:
            raise node.error(f"uses the secret {name}, which would be shown as part of a path. Give it with --env.")
        found = variables.get(name, match[0])
        node.source.expanded += len(found)
        if node.source.expanded > MOST_CHARACTERS:
            limit = units.size(MOST_CHARACTERS)
            raise node.error(f"variables make the file grow past {limit}, which is the limit. Shorten them.")
        if not found and not empty:
            empty.append(match)
        return found

    result = _VARIABLE.sub(value, text)
    for match in empty:
        name = match[1] or match[2]
        # `$OUT/` would be the root directory, and `gs://$BUCKET/data` the bucket `data`.
        if re.fullmatch(r"(\w+://)?", text[: match.start()]) and text[match.end() :].startswith("/"):
            raise node.error(f"starts with {name}, which is empty. Add --env {name}=VALUE.")
        if not result.strip():
            raise node.error(f"is {name}, which is empty. Add --env {name}=VALUE.")
        job.warn(node, f"uses {name}, which is empty, and so is {quoted(result)}.")
    return result


def _read_storage(job: FileJob, path: str, node: Node) -> None:
    fields = node.fields(_STORAGE_KEYS)
    job.ignore(*map(fields.get, _STORAGE_CLOUD))
    how = {"copy": fields.get("mode", Node("MOUNT")).choice(_COPIES), "read_only": _is_read_only(job, fields)}
    if (source := fields.get("source")) and source.value != []:
        job.ignore(fields.get("name"), fields.get("store"), fields.get("_bucket_sub_path"))
        for item in source.items():
            found = _source(job, item)
            below = os.path.join(path, os.path.basename(found)) if isinstance(source.value, list) else path
            _add(job, item, found, below, **how)
    elif name := fields.get("name"):
        scheme = _SCHEMES.get(fields.get("store", Node("")).text().lower(), "bucket")
        job.ignore(fields.get("store") if scheme == "bucket" else None)
        _add(job, node, _below(f"{scheme}://{_name(job, name)}", fields.get("_bucket_sub_path")), path, **how)
    else:
        raise node.entries().get("name", node).error("names no bucket. Give a bucket's name, or a source.")


def _is_read_only(job: FileJob, storage: Fields) -> bool:
    is_read_only = False
    for node in storage.get("config", Node({})).entries().values():
        settings = node.entries() if node.is_mapping else {"": node}
        is_read_only |= settings.pop("read_only", Node("false")).flag()
        job.ignore(*settings.values())
    return is_read_only


def _read_volume(job: FileJob, path: str, node: Node) -> None:
    if not node.is_mapping:
        _add(job, node, f"disk://{_name(job, node)}", path)
        return
    fields = node.fields(("name", "sub_path", "size", "type", "labels", "config"))
    job.ignore(*map(fields.get, ("size", "type", "labels", "config")))
    if "name" in fields:
        _add(job, node, _below(f"disk://{_name(job, fields['name'])}", fields.get("sub_path")), path)
    else:
        job.ignore(fields.get("sub_path"))
        _add(job, node, "", path)


def _add(job: FileJob, node: Node, source: str, path: str, *, copy: bool = False, read_only: bool = False) -> None:
    job.record_origin(f"volumes[{len(job.spec.volumes)}]", node)
    job.spec.volumes.add(source=source, mount_path=to_wire(path), copy=copy, read_only=read_only)


def _below(source: str, sub_path: Node | None) -> str:
    return f"{source}/{sub_path.text().strip('/')}" if sub_path else source


def _name(job: FileJob, node: Node) -> str:
    """Reads the name of a path, a bucket or a disk. An empty one is refused, as it would mean the current directory."""
    if not node.text().strip():
        raise node.error("is empty. Name a path or a bucket, or remove it.")
    return job.literal(node)


def _source(job: FileJob, node: Node) -> str:
    text = _name(job, node)
    return text if "://" in text else _local(text)


def _local(path: str) -> str:
    """SkyPilot means a path of the submitter, so no server may start it from a directory of its own."""
    return path if "\0" in path else to_wire(os.path.abspath(os.path.expanduser(from_wire(path))))
