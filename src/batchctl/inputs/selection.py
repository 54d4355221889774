"""Chooses the inputs of `each_file`. They and the outputs may each be in a directory or in a bucket."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, NamedTuple

from batchctl import buckets, units
from batchctl.buckets import BucketError
from batchctl.errors import Invalid, quoted
from batchctl.inputs import Warn, each_file, outputs

if TYPE_CHECKING:
    from batchctl.buckets.credentials import Access


class Selection(NamedTuple):
    inputs: list[str]
    root: str  # the job's `input_root`, which is empty if it needs none
    skipped: int


def select(
    pattern: str,
    cwd: str,
    output_dir: str,
    command: str,
    access: "Access",
    warn: Warn,
    *,
    skip_existing: bool,
    may_be_none: bool = False,
) -> Selection:
    """`command` is the text of what the job runs. With `may_be_none`, a pattern that matches nothing is no error."""
    output_dir = output_dir.removesuffix("/") if buckets.is_url(output_dir) else output_dir
    if buckets.is_url(pattern):
        from batchctl.buckets.bucket import Buckets  # Most commands need neither.
        from batchctl.inputs import each_object

        with _listing(pattern):
            found = each_object.find(pattern, output_dir, Buckets(access), warn, may_be_none=may_be_none)
    else:
        found = each_file.find(pattern, cwd, output_dir, warn, may_be_none=may_be_none)
    if found.root == output_dir and buckets.is_url(output_dir):
        problem = "each output would overwrite its input. Choose another `output_dir`."
        raise Invalid("", problem, mentions=["output_dir"])
    wanted = found.paths
    if skip_existing:
        if not buckets.is_url(output_dir):
            outputs.check_inputs_are_safe(wanted, found.root, output_dir, workdir="")
        names = [outputs.below(found.root, path) for path in wanted]
        done = done_in(output_dir, names, command, access, warn)
        wanted = [path for path, name in zip(wanted, names, strict=True) if name not in done]
    if found.left_out:
        at_risk = outputs.replaceable(found.left_out, [outputs.below(found.root, path) for path in wanted])
        if unmarked := _unmarked(at_risk, output_dir, access):
            raise _could_replace(unmarked, output_dir, skip_existing=skip_existing)
    root = found.root if output_dir or buckets.is_url(pattern) else ""
    return Selection(wanted, root, len(found.paths) - len(wanted))


def _unmarked(paths: list[str], output_dir: str, access: "Access") -> list[str]:
    """Those of the files below `output_dir` that no job has marked as its output, and that may be the user's own."""
    if not buckets.is_url(output_dir):
        return outputs.not_published(paths, output_dir)
    from batchctl.buckets.bucket import Buckets
    from batchctl.inputs import each_object

    with _listing(output_dir):
        return each_object.not_stored_by_a_job(paths, output_dir, Buckets(access))


def _could_replace(paths: list[str], output_dir: str, *, skip_existing: bool) -> Invalid:
    """The files are often old outputs after all, as `cp -r`, git and many editors drop the mark."""
    files = quoted(f"{output_dir}/{paths[0]}")
    if len(paths) > 1:
        files += f" and {units.count(len(paths) - 1, 'more file')}"
    problem = f"outputs could replace {files}, which the pattern matches and no job has marked as its output."
    fix = "delete them" if skip_existing else "delete them, or keep them with `skip_existing`"
    cause = "Outputs lack that mark if they were copied, or where extended attributes cannot be read"
    advice = f"{cause}: {fix}. For your own files, choose another `output_dir`."
    return Invalid("", f"{problem} {advice}", mentions=["output_dir", "skip_existing"])


def done_in(output_dir: str, names: list[str], command: str, access: "Access", warn: Warn) -> set[str]:
    """Those of the outputs `names` that are whole in this directory or bucket."""
    if not buckets.is_url(output_dir):
        return outputs.Existing(names, output_dir, command, warn).done()
    from batchctl.buckets.bucket import Buckets
    from batchctl.inputs import each_object

    with _listing(output_dir):
        entries, unfinished = each_object.whole_outputs(names, output_dir, Buckets(access))
    existing = outputs.Existing(names, "", command, warn)
    return existing.done_by_name(set(names), entries, entries.__contains__) - unfinished


@contextmanager
def _listing(url: str) -> Iterator[None]:
    try:
        yield
    except BucketError as error:
        raise Invalid("", f"cannot list {quoted(url)}: {error}.") from None
