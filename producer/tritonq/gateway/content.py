"""The parts of a response body, whose length is known before their bytes are in memory."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from tritonq.core.settings import MIB


@dataclass(frozen=True, slots=True)
class Content:
    """Its chunks can be read only once."""

    size: int
    chunks: Iterable[bytes]

    def __len__(self) -> int:
        return self.size


def joined(*parts: bytes | Content) -> Content:
    chunks = (chunk for part in parts for chunk in ([part] if isinstance(part, bytes) else part.chunks))
    return Content(sum(map(len, parts)), chunks)


def json_list(items: Content) -> Content:
    """Makes a JSON list of items that each begin with a comma."""

    def without_first_comma() -> Iterator[bytes]:
        chunks = filter(None, items.chunks)
        yield next(chunks, b"")[1:]
        yield from chunks

    return joined(b"[", Content(max(0, items.size - 1), without_first_comma()), b"]")


def in_blocks(chunks: Iterable[bytes]) -> Iterator[bytes]:
    """Joins chunks until each is worth a trip to a thread and a write to a socket."""
    block = bytearray()
    for chunk in chunks:
        block += chunk
        if len(block) >= MIB:
            yield bytes(block)
            block.clear()
    yield bytes(block)
