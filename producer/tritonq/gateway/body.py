"""A request's body: inflated and held to its limit as it arrives, and kept in a file if it is large."""

from __future__ import annotations

import mmap
import tempfile
import zlib
from collections.abc import Mapping
from typing import IO

from tritonq.core.settings import MIB
from tritonq.gateway.errors import Refusal, invalid, too_large
from tritonq.gateway.settings import GatewaySettings

JSON_LENGTH = "Inference-Header-Content-Length"
WINDOWS = {"gzip": 16 + zlib.MAX_WBITS, "deflate": zlib.MAX_WBITS}
"""zlib's `wbits` for each content coding."""


class Body:
    """`add` is for the event loop. While `busy`, a thread must `digest`, a bounded amount a call."""

    def __init__(self, headers: Mapping[str, str], settings: GatewaySettings) -> None:
        self.json_size = _length(headers, JSON_LENGTH)
        self.size = 0
        self.json_values = 0
        """Roughly how many objects parsing the JSON would make."""
        self._settings = settings
        self._received = 0
        self._waiting = bytearray()
        self._kept = bytearray()
        self._file: IO[bytes] | None = None

        self._coding = headers.get("Content-Encoding", "").strip().lower() or "identity"
        if self._coding not in ("identity", *WINDOWS):
            raise Refusal("unsupported_encoding", "Content-Encoding must be gzip or deflate, or left out")
        self._inflater = zlib.decompressobj(WINDOWS[self._coding]) if self._coding in WINDOWS else None
        if self.json_size == 0:
            raise invalid(f"{JSON_LENGTH} is 0, but the gateway needs the JSON that describes the tensors")
        self._check_json(self.json_size or 0)
        self._check(_length(headers, "Content-Length") or 0)

    def add(self, data: bytes) -> None:
        self._received += len(data)
        self._check(self._received)
        self._waiting += data

    def busy(self, *, at_end: bool) -> bool:
        if at_end and (self._inflater or self._file):
            return bool(self._waiting)
        return len(self._waiting) >= MIB

    def digest(self) -> None:
        data, self._waiting = self._waiting, bytearray()
        self._keep(self._inflate(self._inflater, data) if self._inflater else data)

    def contents(self) -> memoryview:
        """All of it, once it has ended. A file is mapped, so its pages stay the system's to reclaim."""
        if self._inflater and not self._inflater.eof:
            raise invalid(f"the body ends before its {self._coding} stream does")
        if self._file:
            return mapped(self._file)
        return memoryview(self._kept + self._waiting if self._kept else self._waiting)

    def close(self) -> None:
        if self._file:
            self._file.close()

    def _inflate(self, inflater: zlib._Decompress, data: bytearray) -> bytes:
        try:
            inflated = inflater.decompress(data, 4 * MIB)
        except zlib.error:
            raise invalid(f"the body is not {self._coding} data, as Content-Encoding says it is") from None
        if inflater.unused_data:
            raise invalid(f"the body goes on after its {self._coding} stream: compress it all as one")
        if not inflater.eof:
            self._waiting += inflater.unconsumed_tail
        return inflated

    def _keep(self, data: bytes | bytearray) -> None:
        self._check(self.size + len(data))
        end = len(data) if self.json_size is None else max(0, self.json_size - self.size)
        self.json_values += count_values(data[:end])
        self.size += len(data)
        if self._file is None and self.size >= MIB:
            self._file = tempfile.TemporaryFile()  # noqa: SIM115
            self._file.write(self._kept)
            self._kept = bytearray()
        if self._file:
            self._file.write(data)
        else:
            self._kept += data

    def _check(self, size: int) -> None:
        if size > (limit := self._settings.max_body_bytes):
            raise too_large("the body's size", limit, "split the job, or raise gateway.max_body_bytes")
        if self.json_size is None:
            self._check_json(size)

    def _check_json(self, size: int) -> None:
        if size > (limit := self._settings.max_json_bytes):
            remedy = "send binary tensors, split the job, or raise gateway.max_json_bytes"
            raise too_large("the JSON's size", limit, remedy)


def split(contents: memoryview, json_size: int | None) -> tuple[bytes, memoryview]:
    """The JSON, and the binary tensors after it."""
    if json_size is None:
        json_size = len(contents)
    if json_size > len(contents):
        raise invalid(f"{JSON_LENGTH} is {json_size:,}, but the whole body has {len(contents):,} bytes")
    return contents[:json_size].tobytes(), contents[json_size:]


def mapped(file: IO[bytes]) -> memoryview:
    file.flush()
    return memoryview(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ))


def count_values(text: bytes | bytearray) -> int:
    return text.count(b",") + text.count(b"[") + text.count(b"{")


def _length(headers: Mapping[str, str], name: str) -> int | None:
    value = headers.get(name)
    if value is not None and not (value.isascii() and value.isdecimal() and len(value) < 20):
        raise invalid(f"{name} must be a number of bytes, not {value!r:.40}")
    return None if value is None else int(value)
