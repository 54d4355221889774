"""Object storage: S3, and what else obstore can reach. The client, the server and the runner all use this.

credentials   finds a job's credentials, and keeps the server's from it
bucket        lists, downloads and uploads objects

This module only takes URLs apart. A URL is `SCHEME://BUCKET/KEY` with the key as it is: `%20` is three characters.
"""

import re

from batchctl.errors import quoted

_SCHEMES = ("s3://", "gs://", "az://")
_BUCKET = re.compile(r"[A-Za-z0-9][\w.-]*", re.ASCII)
_NOT_IN_KEYS = re.compile(r"[\x00-\x1f\x7f\ud800-\udfff]")


class BucketError(Exception):
    """The message gives the cause, and what to do if that is known."""


def is_url(text: str) -> bool:
    return text.startswith(_SCHEMES)


def split(url: str) -> tuple[str, str]:
    """The URL of the bucket, and the key."""
    scheme, _, rest = url.partition("://")
    name, _, key = rest.partition("/")
    return f"{scheme}://{name}", key


def lies_below(directory: str, url: str) -> bool:
    return url.startswith(f"{directory.removesuffix('/')}/")


def problem_with(url: str) -> str:
    """Why obstore cannot address this URL, or an empty string if it can. The URL may end in a slash."""
    bucket, key = split(url.removesuffix("/") if url.count("/") > 2 else url)
    if not _BUCKET.fullmatch(bucket.partition("://")[2]):
        return f"{quoted(url)} names no bucket. Write it as s3://BUCKET/PATH"
    if url.endswith("//") or (key and {"", ".", ".."}.intersection(key.split("/"))):
        return f"{quoted(url)} has a part that is empty, `.` or `..`. Write the key without it"
    if _NOT_IN_KEYS.search(key):
        return f"{quoted(url)} has a control character, or is not UTF-8. Choose another name"
    return ""
