"""Chooses the inputs of `each_file`. They and the outputs may each be in a directory or in a bucket."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, NamedTuple

from batchctl import buckets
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
        _check_are_earlier_outputs(at_risk, output_dir, access)
    root = found.root if output_dir or buckets.is_url(pattern) else ""
    return Selection(wanted, root, len(found.paths) - len(wanted))


def _check_are_earlier_outputs(paths: list[str], output_dir: str, access: "Access") -> None:
    """A file in the output directory that matches the pattern may be the user's own, which no output may replace."""
    if buckets.is_url(output_dir):
        from batchctl.buckets.bucket import Buckets
        from batchctl.inputs import each_object

        with _listing(output_dir):
            foreign = each_object.not_stored_by_a_job(paths, output_dir, Buckets(access))
    else:
        foreign = outputs.not_published(paths, output_dir)
    if foreign:
        path = quoted(f"{output_dir}/{foreign[0]}")
        problem = f"an output could replace {path}, which matches the pattern and is not marked as a job's output."
        raise Invalid("", f"{problem} Move it away, or choose another `output_dir`.", mentions=["output_dir"])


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
