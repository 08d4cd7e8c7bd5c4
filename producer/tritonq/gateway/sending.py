"""Sends an encoded result: at once if it is small, and otherwise a block at a time from a thread."""

from __future__ import annotations

import re
import zlib
from collections.abc import AsyncIterator, Iterable, Iterator

from starlette.responses import Response, StreamingResponse

from tritonq.gateway.body import JSON_LENGTH, WINDOWS
from tritonq.gateway.call import Call
from tritonq.gateway.result import Encoded
from tritonq.gateway.spool import chunks_of, in_blocks

BINARY = "application/octet-stream"
_SMALL = 32 * 1024
_WORTH_COMPRESSING = 1024
_LEVEL = 1
"""Tensors gain little from more effort."""
_REFUSED = re.compile(r"q=0(\.0*)?")


def send(call: Call, encoded: Encoded, *, compress: bool) -> Response:
    size, chunks = len(encoded.body), chunks_of(encoded.body)
    headers = call.applied | {"Vary": "Accept, Accept-Encoding"}
    media_type = "application/json"
    if encoded.json_size is not None:
        headers[JSON_LENGTH], media_type = str(encoded.json_size), BINARY
    offered = accepted(call.request.headers.get("Accept-Encoding", ""))
    coding = next((each for each in WINDOWS if each in offered), None)
    if compress and coding and size >= _WORTH_COMPRESSING:
        headers["Content-Encoding"] = coding
        chunks = _compressed(chunks, coding)
    else:
        headers["Content-Length"] = str(size)
    if size <= _SMALL:
        return Response(b"".join(chunks), headers=headers, media_type=media_type)
    blocks = chunks if "Content-Encoding" in headers else in_blocks(chunks)
    return StreamingResponse(_from_thread(call, iter(blocks)), headers=headers, media_type=media_type)


def accepted(header: str) -> list[str]:
    """The values of an Accept or Accept-Encoding header, but for those with a weight of 0."""
    offers = (offer.partition(";") for offer in header.lower().replace(" ", "").split(","))
    return [value for value, _, weight in offers if not _REFUSED.fullmatch(weight)]


def _compressed(chunks: Iterable[bytes], coding: str) -> Iterator[bytes]:
    compressor = zlib.compressobj(_LEVEL, wbits=WINDOWS[coding])
    yield from map(compressor.compress, in_blocks(chunks))
    yield compressor.flush()


async def _from_thread(call: Call, blocks: Iterator[bytes]) -> AsyncIterator[bytes]:
    while (block := await call.threads.call(next, blocks, None)) is not None:
        yield block
