"""Cuts lists into pages, by count and by bytes. A token names the position after which the next page begins."""

import base64
import struct
from collections.abc import Callable, Iterable, Iterator
from typing import TypeVar

from google.protobuf.message import Message

from batchctl.errors import Invalid, quoted
from batchctl.spec.checks import check_not_negative
from batchctl.spec.limits import HIGHEST_INDEX

_DEFAULT_SIZE = 100
_LARGEST_SIZE = 1000
_LARGEST_BYTES = 1024 * 1024
_Item = TypeVar("_Item", bound=Message)


def page_size(asked: int) -> int:
    check_not_negative("page_size", asked)
    return min(asked or _DEFAULT_SIZE, _LARGEST_SIZE)


def position_in(token: str, length: int) -> tuple[int, ...] | None:
    """Decodes a token that `token_for` made of `length` numbers. None for the first page."""
    if not token:
        return None
    try:
        position = struct.unpack(f"!{length}q", base64.b64decode(token, altchars=b"-_", validate=True))
    except (ValueError, struct.error):
        raise bad_token(token) from None
    if min(position) < 0:
        raise bad_token(token)
    return position


def first_task_in(token: str) -> int:
    """The index at which a page of tasks starts."""
    after = position_in(token, 1)
    return min(after[0], HIGHEST_INDEX) + 1 if after else 0


def bad_token(token: str) -> Invalid:
    problem = f"{quoted(token)} is not the next_page_token of this list. Leave it empty to start over."
    return Invalid("page_token", problem)


def token_for(position: tuple[int, ...]) -> str:
    return base64.urlsafe_b64encode(struct.pack(f"!{len(position)}q", *position)).decode()


def cut(items: Iterable[_Item], size: int) -> tuple[list[_Item], bool]:
    """Returns a page, and whether another follows. `items` must hold one more than `size`, if there is one."""
    page: list[_Item] = []
    bytes_left = _LARGEST_BYTES
    for item in items:
        bytes_left -= item.ByteSize()
        if page and (len(page) == size or bytes_left < 0):
            return page, True
        page.append(item)
    return page, False


def page_of(
    items: Iterable[_Item], size: int, position_of: Callable[[_Item], tuple[int, ...]]
) -> tuple[list[_Item], str]:
    """Returns a page, as `cut` makes it, and the token of the next."""
    page, has_more = cut(items, size)
    return page, token_for(position_of(page[-1])) if has_more else ""


def split(texts: Iterable[str]) -> Iterator[list[str]]:
    """Groups ASCII texts into pages of about a megabyte, for the replies of a stream."""
    page: list[str] = []
    size = 0
    for text in texts:
        page.append(text)
        if (size := size + len(text)) >= _LARGEST_BYTES:
            yield page
            page, size = [], 0
    if page:
        yield page
