"""Turns a log's bytes into the strings of TailLogs."""

import codecs
from collections.abc import AsyncIterator, Iterator

from batchctl.logs.reader import Piece

_CHUNK_BYTES = 64 * 1024


async def text_of(pieces: AsyncIterator[tuple[int, Piece]]) -> AsyncIterator[str]:
    """A character that is split between pieces stays whole, and invalid UTF-8 becomes U+FFFD."""
    decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")
    async for _, piece in pieces:
        if piece.dropped:
            yield f"{decoder.decode(b'', final=True)}\n[batchctl: {piece.dropped:,} bytes were not kept]\n"
        for start in range(0, len(piece.data), _CHUNK_BYTES):
            for chunk in _chunks(decoder.decode(piece.data[start : start + _CHUNK_BYTES])):
                yield chunk
    if rest := decoder.decode(b"", final=True):
        yield rest


def _chunks(text: str) -> Iterator[str]:
    """Cut after decoding, since U+FFFD takes three bytes in place of one."""
    if text.isascii():  # Python knows that without looking.
        yield from filter(None, [text])
        return
    data, start = text.encode(), 0
    while start < len(data):
        chunk, length = codecs.utf_8_decode(data[start : start + _CHUNK_BYTES], "strict", False)
        start += length
        yield chunk
