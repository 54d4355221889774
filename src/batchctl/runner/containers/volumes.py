"""Makes, copies and checks the sources of volumes on the node."""

import os
import shutil
import stat
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from batchctl import buckets
from batchctl.buckets import BucketError
from batchctl.buckets.bucket import Buckets
from batchctl.errors import quoted
from batchctl.runner.errors import NOT_FOUND, CannotStart
from batchctl.runner.files import with_umask
from batchctl.runner.launch_options import Bind, SandboxPlan
from batchctl.runner.protocol import Launch

_USUAL_UMASK = 0o022


def prepare(launch: Launch, plan: SandboxPlan, directory: Path) -> None:
    """Makes the new volumes and the copies, and checks that the other sources exist."""
    for root in plan["roots"]:
        if not os.path.exists(root):
            raise _missing(root)
    for supply in plan["supplies"]:
        path, original = directory / supply["path"], supply["copy_of"]
        if buckets.is_url(original):
            _download(launch, original, path)
        elif original:
            _copy(original, path, directory)
        else:
            path.mkdir()
            path.chmod(0o777)  # The image may have a user of its own. Other users cannot enter the home above.
    for bind in plan["volumes"]:
        located(bind, directory)


def located(bind: Bind, directory: Path) -> Bind:
    """Returns the bind with an absolute source, which is made if it is not there, as `docker run --volume` does."""
    source = directory / bind["source"]
    if not source.exists():
        try:
            with with_umask(_USUAL_UMASK):
                source.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            problem = f"the volume {quoted(str(source))} is not on its node, and cannot be made: {error.strerror}"
            raise CannotStart(problem) from error
    return bind | {"source": str(source)}


def outermost_first(binds: Iterable[Bind]) -> list[Bind]:
    return sorted(binds, key=lambda bind: bind["target"].count("/"))


def make_inner_mount_points(binds: list[Bind]) -> None:
    """For each volume that lies in another. Docker would make them as root, and Apptainer not at all."""
    for index, inner in enumerate(binds):
        target = Path(inner["target"])
        if outers := [outer for outer in binds[:index] if Path(outer["target"]) in target.parents]:
            point = Path(outers[-1]["source"], target.relative_to(outers[-1]["target"]))
            is_directory = os.path.isdir(inner["source"])
            with suppress(OSError), with_umask(_USUAL_UMASK):  # The runtime will say so, if it cannot do without.
                (point if is_directory else point.parent).mkdir(parents=True, exist_ok=True)
                if not os.path.lexists(point):
                    point.touch()


def _download(launch: Launch, url: str, path: Path) -> None:
    try:
        with with_umask(_USUAL_UMASK):
            Buckets.for_job(launch["bucket_access"], launch["env"]).download_all(url, str(path))
    except (BucketError, OSError) as error:
        raise CannotStart(f"cannot copy the volume {quoted(url)}: {error}") from error


def _copy(original: str, path: Path, directory: Path) -> None:
    def left_out(parent: str, names: list[str]) -> list[str]:
        """Sockets and pipes cannot be copied, and a copy that lies in its original would have no end."""
        return [name for name in names if not can_copy(os.lstat(os.path.join(parent, name)))]

    def can_copy(status: os.stat_result) -> bool:
        is_plain = stat.S_IFMT(status.st_mode) in (stat.S_IFREG, stat.S_IFDIR, stat.S_IFLNK)
        return is_plain and not os.path.samestat(status, ours)

    ours = directory.parent.stat()
    if not os.path.exists(original):
        raise _missing(original)
    try:
        if os.path.isdir(original):
            shutil.copytree(original, path, symlinks=True, ignore=left_out)
        elif os.path.isfile(original):
            shutil.copy2(original, path)
        else:  # A device may have no end.
            raise CannotStart(f"cannot copy the volume {quoted(original)}: it is neither a file nor a directory")
    except RecursionError:
        raise CannotStart(f"cannot copy the volume {quoted(original)}: its directories are nested too deeply") from None
    except OSError as error:
        # `copytree` gathers its errors, each as the two paths and a reason.
        reason = error.args[0][0][2] if isinstance(error.args[0], list) else error.strerror or error
        raise CannotStart(f"cannot copy the volume {quoted(original)}: {reason}") from error


def _missing(source: str) -> CannotStart:
    return CannotStart(f"the volume {quoted(source)} is not on its node. Make it, or correct the path.", NOT_FOUND)
