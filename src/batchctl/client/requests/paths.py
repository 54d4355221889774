"""Sets the paths in a job's spec: its working directory, its upload and its output directory.

For a local server they become absolute. For a server on another machine, a path that the user probably means on this
one is refused, with the advice to upload it.
"""

import os
from contextlib import suppress
from pathlib import PurePath
from typing import TYPE_CHECKING, NamedTuple, cast

from batchctl import buckets
from batchctl.buckets import BucketError
from batchctl.client import logger
from batchctl.client.errors import InvalidRequest
from batchctl.client.requests.inheritance import absolute
from batchctl.client.wire.connection import Connection
from batchctl.errors import quoted
from batchctl.spec.options import JobOptions, Path
from batchctl.v1.blob_service_pb2 import FindMissingPathsRequest
from batchctl.v1.spec_pb2 import JobSpec
from batchctl.wire_text import from_wire, to_wire

if TYPE_CHECKING:
    from batchctl.buckets.credentials import Access

# A placeholder for a tree's hash, until `client.uploads` has sent the tree. A server would refuse it.
UNSENT = "unsent"
_ADD_UPLOAD = "Add `upload` with the directory of your code, which sends the inputs and brings the outputs back."


def set_paths(spec: JobSpec, options: JobOptions, *, is_local: bool, is_listed_later: bool) -> None:
    """With `is_listed_later` the server lists the job's inputs, so their paths are those of its machine."""
    if (upload := options.get("upload")) is not None:
        _set_upload(spec, upload)
        _mark_transfers(spec, options, is_local=is_local, is_listed_later=is_listed_later)
    elif is_local:
        spec.workdir = to_wire(absolute(from_wire(spec.workdir)))
    else:
        _refuse_relative_paths(spec, options, is_listed_later=is_listed_later)
    set_output_dir(spec, options)
    if not is_local:
        _pass_on_endpoint(spec)


def set_output_dir(spec: JobSpec, options: JobOptions) -> None:
    if _is_in_bucket(given := options.get("output_dir")):
        spec.output_dir = to_wire(str(given).removesuffix("/"))
    elif given is not None:
        output_dir = absolute(given)
        if not os.fspath(given) or (os.path.exists(output_dir) and not os.path.isdir(output_dir)):
            problem = f"{quoted(os.fspath(given))} is not a directory. Name a directory, which need not exist yet."
            raise InvalidRequest(problem, field="output_dir")
        spec.output_dir = to_wire(output_dir)


def _refuse_relative_paths(spec: JobSpec, options: JobOptions, *, is_listed_later: bool) -> None:
    """For a job that runs on another machine, and has no upload."""
    workdir = from_wire(spec.workdir)
    if workdir and not (workdir.startswith(("/", "~")) or spec.workdir_tree):
        problem = f"{quoted(workdir)} is relative, so it is one directory here and another on the server."
        advice = "Give it as `upload` to send it there, or give its absolute path on the server."
        raise InvalidRequest(f"{problem} {advice}", field="workdir", mentions=["upload"])
    for name in ("output_dir",) if is_listed_later else ("each_file", "output_dir"):
        path = os.fspath(cast(Path, options.get(name) or ""))
        if path and not (path.startswith("/") or _is_in_bucket(path)):
            problem = f"{quoted(path)} is on this machine, and the job runs on the server's."
            advice = f"{_ADD_UPLOAD} If the two machines share the files, give an absolute path."
            raise InvalidRequest(f"{problem} {advice}", field=name, mentions=["upload"])
    if workdir or spec.workdir_tree or spec.pool:
        return
    for name in ("stdout_file", "stderr_file"):
        if name in options and (path := from_wire(getattr(spec, name))) and not path.startswith("/"):
            problem = f"{quoted(path)} is relative, and the job starts in a directory of its own on the server."
            raise InvalidRequest(f"{problem} Give an absolute path there, or use `batchctl logs`.", field=name)


async def compare_with_server(connection: Connection, spec: JobSpec, first_input: str) -> None:
    """Checks that the job's absolute paths are the same files on a remote server as here, by their inodes."""
    if await connection.is_local():
        return
    here = await connection.transport.offload(lambda: _local_paths(spec, first_input))
    if not here:
        return
    request = FindMissingPathsRequest(paths=[to_wire(one.path) for one in here])
    there = await connection.call(lambda stubs: stubs.blobs.FindMissingPaths, request)
    for path, field, inode, is_below_cwd in here:
        advice = "Give it as `upload` to send it there." if field == "workdir" else _ADD_UPLOAD
        if to_wire(path) in there.paths:
            problem = f"{quoted(path)} is on this machine, and the server's has no such path."
            raise InvalidRequest(f"{problem} {advice} Or name a path on the server.", field=field, mentions=["upload"])
        if there.inodes.get(to_wire(path), inode) != inode:
            problem = f"{quoted(path)} is one place here and another on the server."
            if is_below_cwd:
                advice += " If you mean the server's, submit from outside this directory."
                raise InvalidRequest(f"{problem} {advice}", field=field, mentions=["upload"])
            logger.warning("%s The job uses the server's.", problem)


class _LocalPath(NamedTuple):
    path: str
    field: str
    inode: int
    is_below_cwd: bool  # Then the user most likely means this machine's, as in `$PWD/out`.


def _local_paths(spec: JobSpec, first_input: str) -> list[_LocalPath]:
    """The job's paths that exist here and are not uploaded. For a new output directory, that is its nearest parent."""
    output_dir = "" if spec.store_outputs else from_wire(spec.output_dir)
    while output_dir.startswith("/") and not os.path.exists(output_dir):
        output_dir = os.path.dirname(output_dir)
    by_field = {
        "workdir": "" if spec.pool or spec.workdir_tree else from_wire(spec.workdir),
        "": "" if spec.input_tree else first_input,
        "output_dir": output_dir,
    }
    found = []
    for field, path in by_field.items():
        if path.startswith("/") and path != "/":
            with suppress(OSError, ValueError):
                cwd = os.getcwd()
                is_below_cwd = cwd != "/" and PurePath(os.path.realpath(path)).is_relative_to(cwd)
                found.append(_LocalPath(path, field, os.stat(path).st_ino, is_below_cwd))
    return found


def _set_upload(spec: JobSpec, upload: Path) -> None:
    if not (os.fspath(upload) and os.path.isdir(directory := absolute(upload))):
        problem = f"{quoted(os.fspath(upload))} is not a directory. Name the one that holds the job's code."
        raise InvalidRequest(problem, field="upload")
    spec.workdir = to_wire(directory)
    if spec.pool:
        logger.warning("a pool's workers have their own directory, so only this job's inputs and outputs travel")
    else:
        spec.workdir_tree = UNSENT


def _mark_transfers(spec: JobSpec, options: JobOptions, *, is_local: bool, is_listed_later: bool) -> None:
    """A job with an upload also uploads its input files, and a remote server stores its outputs for download."""
    if not is_listed_later:
        if options.get("each_file") is not None and not _is_in_bucket(options["each_file"]):
            spec.input_tree = UNSENT
    elif not is_local:
        for name in ("each_file", "each_line", "each_row"):
            if (path := from_wire(getattr(spec, name))) and not (path.startswith("/") or buckets.is_url(path)):
                problem = f"{quoted(path)} is on this machine, and the server reads it only when the job starts."
                raise InvalidRequest(f"{problem} Give an absolute path on the server.", field=name)
    if not is_local and options.get("output_dir") is not None and not _is_in_bucket(options["output_dir"]):
        spec.store_outputs = True


def _is_in_bucket(path: object) -> bool:
    return isinstance(path, str) and buckets.is_url(path)


def bucket_access(spec: JobSpec) -> "Access":
    """The credentials for listing a bucket here. The job's variables override this process's, as in its tasks."""
    own = {from_wire(name): from_wire(value) for name, value in {**spec.env, **spec.secrets}.items()}
    return {"env": {**os.environ, **own}, "scope": "machine"}


def _pass_on_endpoint(spec: JobSpec) -> None:
    """A job on another machine inherits no variables, and `s3://` must mean there what it means here."""
    paths = spec.each_file, spec.input_root, spec.output_dir, *(volume.source for volume in spec.volumes if volume.copy)
    if any(path.startswith("s3://") for path in paths):
        from batchctl.buckets import credentials  # Most commands do not need it.

        with suppress(BucketError):
            for name, value in credentials.location_variables(bucket_access(spec)).items():
                if not any(name in given for given in (spec.env, spec.secrets, spec.secret_refs)):
                    spec.env[name] = to_wire(value)
