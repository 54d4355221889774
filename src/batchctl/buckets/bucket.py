"""Lists, downloads and uploads objects with obstore, which pages listings and repeats throttled requests.

obstore is imported on first use: it is an extra, and the runner loads it only in its forks.
"""

import importlib
import itertools
import os
import re
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from datetime import timedelta
from typing import TYPE_CHECKING, Any, BinaryIO, NamedTuple, Self

from batchctl import buckets
from batchctl.buckets import BucketError, credentials
from batchctl.buckets.credentials import Access
from batchctl.errors import quoted

if TYPE_CHECKING:
    from obstore.store import ObjectStore

NEEDS_THE_EXTRA = "object storage needs the extra `s3`. Run `pip install '.[s3]'` in batchctl's source"
REQUESTS_AT_ONCE = 16  # where one caller has many to make
# A transfer holds a few pieces in memory, whatever the size of its object.
_PIECE_SIZE = 8 * 1024**2
_PIECES_AT_ONCE = 4
_MOST_PIECES = 10_000  # as S3 allows
_PAGE_SIZE = 1000
_DEFAULT_ATTEMPTS = 15
_LONGEST_DELAY = timedelta(seconds=5)
# obstore's default is 30 s for a whole request, which a large object outlasts.
_TIMEOUTS = {"timeout": timedelta(days=1), "read_timeout": timedelta(minutes=2)}
_ORIGIN = "batchctl"  # the key of the metadata that says which task stored an object
_S3_ERROR = re.compile(r"<Code>(.*?)</Code>\s*<Message>(.*?)</Message>", re.DOTALL)
_BAD_KEY = re.compile(r'Path "(.*?)"(?: contained empty path segment|: Encountered illegal character)', re.DOTALL)
_REQUEST = re.compile(r"Error performing [A-Z]+ (https?://[^/\s]+)")

Check = Callable[[], None]  # is called between pieces, and raises to end the transfer


class Missing(BucketError):
    """There is no such object."""


class Exists(BucketError):
    """The object exists, and may not be replaced."""


class Listed(NamedTuple):
    url: str
    size: int


def preload() -> None:
    """Imports all that is needed later, in a process that will become a user who may not read Python's files."""
    with suppress(ImportError):
        for name in ("obstore", "configparser", "mimetypes", "concurrent.futures.thread", "encodings.utf_8_sig"):
            importlib.import_module(name)


class Buckets:
    """All the buckets that one set of credentials reaches. Methods block, raise BucketError, and are thread-safe."""

    def __init__(self, access: Access) -> None:
        self._access = access
        self._stores: dict[str, ObjectStore] = {}
        self._lock = threading.Lock()

    @classmethod
    def for_job(cls, access: Access, env: dict[str, str]) -> Self:
        """The buckets of a job. It replaces this process's variables, so the process must work for that job alone."""
        access = Access(env=access["env"] | env, scope=access["scope"])
        credentials.adopt(access)
        return cls(access)

    def below(self, directory: str, *, is_recursive: bool = True) -> Iterator[Listed]:
        """Lists the objects below it. A folder marker looks like an empty object, as obstore drops its slash."""
        bucket, _ = buckets.split(directory)
        with self._store_of(directory) as (store, prefix):
            if is_recursive:
                found = (one for page in store.list(prefix, chunk_size=_PAGE_SIZE) for one in page)
            else:
                found = (one for one in store.list_with_delimiter(prefix)["objects"])
            for one in found:
                if buckets.lies_below(directory, url := f"{bucket}/{one['path']}"):
                    yield Listed(url, one["size"])

    def origin_of(self, url: str) -> str | None:
        """The `origin` that the object was uploaded with, if any. None if there is no such object."""
        with suppress(Missing), self._store_of(url) as (store, key):
            return store.get(key, options={"head": True}).attributes.get(_ORIGIN, "")
        return None

    def read(self, url: str) -> Iterator[bytes]:
        with self._store_of(url) as (store, key):
            found = store.get(key)
            if found.meta["size"] > _PIECE_SIZE:
                yield from found.stream(_PIECE_SIZE)
            else:
                yield bytes(found.bytes())

    def download(self, url: str, path: str, check: Check = lambda: None) -> None:
        with open(path, "xb") as file:
            for piece in self.read(url):
                check()
                file.write(piece)

    def download_all(self, url: str, path: str) -> None:
        """Copies the object `url` to the file `path`, or else all that lies below it into that directory."""
        from concurrent.futures import ThreadPoolExecutor

        def download(one: Listed) -> None:
            place = f"{path}/{one.url.removeprefix(url).lstrip('/')}"
            if one.size or self.origin_of(one.url) is not None:
                os.makedirs(os.path.dirname(place), exist_ok=True)
                self.download(one.url, place)
            else:
                os.makedirs(place, exist_ok=True)

        if buckets.split(url)[1] and not url.endswith("/") and self.origin_of(url) is not None:
            self.download(url, path)
            return
        found = self.below(url)
        with ThreadPoolExecutor(REQUESTS_AT_ONCE) as threads:
            while list(threads.map(download, itertools.islice(found, _PAGE_SIZE))):
                pass
        if not os.path.isdir(path):
            raise Missing("there is no object at or below it")

    def upload(self, path: str, url: str, origin: str, check: Check, *, may_replace: bool) -> None:
        """The object appears whole or not at all. Raises Exists."""
        import mimetypes

        content_type, encoding = mimetypes.guess_type(url)
        attributes = {_ORIGIN: origin} | ({"Content-Type": content_type} if content_type and not encoding else {})
        with open(path, "rb") as file, self._store_of(url) as (store, key):
            size = os.fstat(file.fileno()).st_size
            if not may_replace and size <= _PIECE_SIZE:
                with suppress(NotImplementedError):  # with AWS_CONDITIONAL_PUT=disabled
                    store.put(key, file.read(), attributes=attributes, mode="create")
                    return
                file.seek(0)
            if not may_replace and self.origin_of(url) is not None:
                raise Exists
            if size <= _PIECE_SIZE:
                store.put(key, file.read(), attributes=attributes, use_multipart=False)
                return
            piece_size = max(_PIECE_SIZE, size // _MOST_PIECES + 1)
            pieces = _pieces_of(file, piece_size, check)
            store.put(key, pieces, attributes=attributes, chunk_size=piece_size, max_concurrency=_PIECES_AT_ONCE)

    def create_empty(self, url: str) -> None:
        with self._store_of(url) as (store, key):
            store.put(key, b"")

    def delete(self, url: str) -> None:
        with suppress(Missing), self._store_of(url) as (store, key):
            store.delete(key)

    @contextmanager
    def _store_of(self, url: str) -> Iterator[tuple["ObjectStore", str]]:
        """Yields the URL's store and key. It turns obstore's errors, which run to many lines, into ours."""
        try:
            from obstore import exceptions
        except ImportError:
            raise BucketError(NEEDS_THE_EXTRA) from None
        if problem := buckets.problem_with(url):
            raise BucketError(problem)
        bucket, key = buckets.split(url)
        try:
            with self._lock:
                if bucket not in self._stores:
                    self._stores[bucket] = _open(bucket, self._access)
            yield self._stores[bucket], key.removesuffix("/")
        except exceptions.AlreadyExistsError:
            raise Exists from None
        except FileNotFoundError as error:
            raise Missing(_cause_of(error, bucket)) from None
        except (exceptions.BaseError, ValueError) as error:
            raise BucketError(_cause_of(error, bucket)) from None
        except BaseException as error:
            if type(error).__name__ != "PanicException":  # No module exports it, and it is no Exception.
                raise
            problem = f"obstore cannot make its request: {_cause_of(error, bucket)}"
            raise BucketError(f"{problem}. Check the credentials and the region for stray characters") from None


def _pieces_of(file: BinaryIO, size: int, check: Check) -> Iterator[bytes]:
    while piece := file.read(size):
        check()
        yield piece


def _open(bucket: str, access: Access) -> "ObjectStore":
    from obstore.store import AzureStore, GCSStore, S3Store

    scheme, _, name = bucket.partition("://")
    options: dict[str, Any] = credentials.options_for(scheme, access)
    if options.keys().isdisjoint(("credential_provider", "skip_signature")):
        credentials.check_are_set_here(scheme, access)
    endpoint = options.get("aws_endpoint_url_s3")
    if endpoint and not re.fullmatch(r"https?://[\w.:\[\]-]+(/[\w./-]*)?", endpoint, re.ASCII):
        raise BucketError(f"the endpoint {quoted(endpoint)} is not a URL. Write it as https://HOST:PORT")
    attempts = access["env"].get("AWS_MAX_ATTEMPTS", "")
    retries = max(int(attempts) if attempts.isdecimal() else _DEFAULT_ATTEMPTS, 1) - 1
    options["retry_config"] = {"max_retries": retries, "backoff": {"max_backoff": _LONGEST_DELAY}}
    options["client_options"] = _TIMEOUTS | ({"allow_http": True} if str(endpoint).startswith("http:") else {})
    store: ObjectStore = {"s3": S3Store, "gs": GCSStore, "az": AzureStore}[scheme](name, **options)
    return store


def _cause_of(error: BaseException, bucket: str) -> str:
    text = str(error).partition("\n\nDebug source:")[0]
    if answer := _S3_ERROR.search(text):
        return f"{answer[1]}: {quoted(answer[2].removesuffix('.'))}"
    if key := _BAD_KEY.search(text):
        problem = "has a control character, or a part that is empty, `.` or `..`, so no file can have that name"
        return f"the key {quoted(key[1])} in {bucket} {problem}. Rename it, or name a prefix that does not hold it"
    if (request := _REQUEST.search(text)) and "error sending request" in text:
        return f"there is no answer from {quoted(request[1])}. Check the network, the endpoint and the region"
    return ascii(" ".join(text.split()))[1:-1]
