"""Finds the inputs of `each_file` in a bucket, and the outputs that a bucket has already."""

import posixpath
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import lru_cache

from batchctl import buckets, patterns, provenance
from batchctl.buckets.bucket import REQUESTS_AT_ONCE, Buckets
from batchctl.errors import Invalid, quoted
from batchctl.inputs import Warn, too_many_tasks
from batchctl.inputs.each_file import Files, warn_of
from batchctl.spec.limits import MOST_TASKS


def find(pattern: str, output_dir: str, storage: Buckets, warn: Warn, *, may_be_none: bool) -> Files:
    """As `each_file.find`, with URLs for paths. Raises BucketError."""
    if pattern.endswith("/") or not buckets.split(pattern)[1]:
        advice = f"{quoted(pattern.removesuffix('/') + '/**')} matches every object below it."
        raise Invalid("", f"{quoted(pattern)} names no object. {advice}")
    globs = _globs(pattern)
    urls: set[str] = set()
    empty: set[str] = set()
    left_out: set[str] = set()
    for directory, glob in globs.items():
        excluded = output_dir if buckets.lies_below(directory, output_dir) else ""
        seen: set[str] = set()
        for url, size in storage.below(directory, is_recursive=glob.is_deep):
            if not glob.matches(url[len(directory) + 1 :]):
                continue
            if excluded and buckets.lies_below(excluded, url):
                left_out.add(url.removeprefix(f"{excluded}/"))
            else:
                if size and url in seen:
                    problem = f"{quoted(url)} is there twice, once with a slash at the start or the end of its key."
                    raise Invalid("", f"{problem} Rename that one.")
                (seen if size else empty).add(url)
                if len(urls) + len(seen) + len(empty) > MOST_TASKS:
                    raise too_many_tasks()
        urls |= seen
    urls |= _without_folder_markers(empty - urls, urls, storage, warn)
    bucket, _ = buckets.split(pattern)
    root = f"{bucket}/{posixpath.commonpath([buckets.split(one)[1] for one in globs])}".removesuffix("/")
    if not (urls or may_be_none):
        advice = f"It was looked for in {quoted(root)}. Case matters, and `**/` reaches into subdirectories."
        raise Invalid("", f"no object matches {quoted(pattern)}. {advice}")
    return Files(root, sorted(urls), sorted(left_out))


def not_stored_by_a_job(paths: Sequence[str], output_dir: str, storage: Buckets) -> list[str]:
    """Those of the objects below `output_dir` that are no task's output."""
    with ThreadPoolExecutor(REQUESTS_AT_ONCE) as threads:
        origins = threads.map(storage.origin_of, (f"{output_dir}/{path}" for path in paths))
        return [path for path, origin in zip(paths, origins, strict=True) if origin == ""]


def whole_outputs(names: Sequence[str], output_dir: str, storage: Buckets) -> tuple[set[str], set[str]]:
    """What lies beside the outputs `names`, by its path below `output_dir`, and the names that are half stored."""
    directories, entries, marked = set(map(posixpath.dirname, names)), set(), set()
    for url, size in storage.below(output_dir):
        path = url[len(output_dir) + 1 :]
        if path.startswith(provenance.UNFINISHED_PREFIX):
            marked.add(path.removeprefix(provenance.UNFINISHED_PREFIX))
        elif size or posixpath.dirname(path) in directories:
            while path and posixpath.dirname(path) not in directories:
                path = posixpath.dirname(path)
            entries.add(path)
    return entries, {name for name in names if provenance.source_of(name) in marked} if marked else set()


class _Glob:
    """Matches paths below one directory against the patterns that start there."""

    def __init__(self) -> None:
        self.is_deep = False
        self._names: set[str] = set()
        self._patterns: list[tuple[str, ...]] = []
        self._last_components_in = lru_cache(maxsize=1024)(self._last_components)

    def add(self, components: list[str]) -> None:
        if components[-1] == patterns.ANY_DEPTH:
            components.append("*")
        self.is_deep |= len(components) > 1
        if len(components) == 1 and (name := patterns.literal(components[0])):
            self._names.add(name)
        else:
            self._patterns.append(tuple(components))

    def matches(self, path: str) -> bool:
        directory, _, name = path.rpartition("/")
        return path in self._names or any(_fits(last, name) for last in self._last_components_in(directory))

    def _last_components(self, directory: str) -> set[str]:
        """Of the patterns whose other components match the directory."""
        rests = {rest for pattern in self._patterns for rest in _rests(pattern)}
        for name in filter(None, directory.split("/")):
            fitting = (rest for rest in rests if len(rest) > 1 and _fits(rest[0], name))
            rests = {one for rest in fitting for one in _rests(rest if rest[0] == patterns.ANY_DEPTH else rest[1:])}
        return {rest[0] for rest in rests if len(rest) == 1}


def _rests(pattern: tuple[str, ...]) -> Iterator[tuple[str, ...]]:
    """`**` may also match nothing."""
    yield pattern
    while pattern[0] == patterns.ANY_DEPTH:
        yield (pattern := pattern[1:])


def _fits(component: str, name: str) -> bool:
    return name == component or bool(re.match(patterns.component_regex(component), name))


def _globs(pattern: str) -> dict[str, _Glob]:
    """By the URL of the directory that has to be listed for them."""
    bucket, key = buckets.split(pattern)
    globs: dict[str, _Glob] = defaultdict(_Glob)
    try:
        for word in patterns.expand_braces(key):
            if problem := buckets.problem_with(f"{bucket}/{word}/"):
                raise Invalid("", f"{problem}.")
            directory, components = bucket, word.split("/")
            while len(components) > 1 and (name := patterns.literal(components[0])):
                directory, components = f"{directory}/{name}", components[1:]
            for component in components:
                patterns.component_regex(component)
            globs[directory].add(components)
    except patterns.PatternError as error:
        raise Invalid("", str(error)) from None
    return globs


def _without_folder_markers(empty: set[str], others: set[str], storage: Buckets, warn: Warn) -> set[str]:
    """A listing shows the marker `photos/` as an empty object `photos`, so only a request for that tells them apart."""
    if not empty:
        return empty
    with ThreadPoolExecutor(REQUESTS_AT_ONCE) as threads:
        origins = zip(empty, threads.map(storage.origin_of, empty), strict=True)
        markers = {url for url, origin in origins if origin is None}
    unexplained = markers.difference(map(posixpath.dirname, (*empty, *others)))
    warn_of(dict.fromkeys(unexplained, "it only marks a folder"), warn)
    return empty - markers
