"""Sends an encoded result: in one piece up to 32 KiB, and otherwise a block at a time from a thread."""

import re
import zlib
from collections.abc import AsyncIterator, Iterable, Iterator

from starlette.responses import Response, StreamingResponse

from tritonq.gateway.body import JSON_LENGTH, ZLIB_WBITS
from tritonq.gateway.content import in_blocks
from tritonq.gateway.responses import BINARY
from tritonq.gateway.result import Encoded
from tritonq.gateway.routing import RequestContext

_STREAM_ABOVE = 32 * 1024
_WORTH_COMPRESSING = 1024
_LEVEL = 1  # Higher levels barely shrink tensors further.
_ZERO_WEIGHT = re.compile(r"q=0(\.0*)?")


def send(context: RequestContext, encoded: Encoded, *, compress: bool) -> Response:
    size, chunks = len(encoded.body), encoded.body.chunks
    headers = context.wait_header | {"Vary": "Accept, Accept-Encoding"}
    media_type = "application/json"
    if encoded.json_size is not None:
        headers[JSON_LENGTH], media_type = str(encoded.json_size), BINARY
    offered = accepted(context.headers.get("Accept-Encoding", ""))
    coding = next((each for each in ZLIB_WBITS if each in offered), None)
    if compress and coding and size >= _WORTH_COMPRESSING:
        headers["Content-Encoding"] = coding
        chunks = _compressed(chunks, coding)
    else:
        headers["Content-Length"] = str(size)
    if size <= _STREAM_ABOVE:
        return Response(b"".join(chunks), headers=headers, media_type=media_type)
    blocks = chunks if "Content-Encoding" in headers else in_blocks(chunks)
    return StreamingResponse(_from_thread(context, iter(blocks)), headers=headers, media_type=media_type)


def accepted(header: str) -> list[str]:
    """Returns the values of an Accept or Accept-Encoding header, except those with a weight of 0."""
    offers = (offer.partition(";") for offer in header.lower().replace(" ", "").split(","))
    return [value for value, _, weight in offers if not _ZERO_WEIGHT.fullmatch(weight)]


def _compressed(chunks: Iterable[bytes], coding: str) -> Iterator[bytes]:
    compressor = zlib.compressobj(_LEVEL, wbits=ZLIB_WBITS[coding])
    yield from map(compressor.compress, in_blocks(chunks))
    yield compressor.flush()


async def _from_thread(context: RequestContext, blocks: Iterator[bytes]) -> AsyncIterator[bytes]:
    while (block := await context.threads.call(next, blocks, None)) is not None:
        yield block
