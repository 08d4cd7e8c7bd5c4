"""From a file's bytes to its lines."""

from __future__ import annotations

import codecs
import re

from tritonq.core.errors import InvalidInput

# UTF-32's little-endian mark begins with UTF-16's, so it comes first.
_MARKS = {
    codecs.BOM_UTF32_LE: "UTF-32-LE",
    codecs.BOM_UTF32_BE: "UTF-32-BE",
    codecs.BOM_UTF16_LE: "UTF-16-LE",
    codecs.BOM_UTF16_BE: "UTF-16-BE",
    codecs.BOM_UTF8: "UTF-8",
}
_NOT_TEXT = {
    b"PK\x03\x04": "it is a zip archive or a workbook: unpack it, or save the sheet as CSV",
    b"\xd0\xcf\x11\xe0": "it is an Excel workbook: save the sheet as CSV",
    b"\x1f\x8b": "it is compressed with gzip: unpack it",
    b"\x93NUMPY": "it is a NumPy array: pass --format npy",
    b"{\\rtf": "it is rich text: save it as plain text",
}
# Not str.splitlines, which also breaks at characters that an editor shows within a line.
_LINE_END = re.compile(r"\r*\n|\r")


def decode(data: bytes, encoding: str | None) -> list[str]:
    for start, problem in _NOT_TEXT.items():
        if data.startswith(start):
            raise InvalidInput(problem)
    marked = next((name for mark, name in _MARKS.items() if data.startswith(mark)), None)
    encoding = marked or encoding or _unmarked(data)
    try:
        text = data.decode(encoding)
    except LookupError:
        raise InvalidInput(f"--encoding: {encoding!r} is no text encoding: try utf-8 or cp1252") from None
    except UnicodeDecodeError as error:
        line = len(_LINE_END.split(data[: error.start].decode(encoding, "replace")))
        raise InvalidInput(
            f"line {line} is not {encoding} (byte 0x{data[error.start]:02x}): save the file as UTF-8, or "
            "name its encoding, such as --encoding cp1252"
        ) from None
    if "\0" in text:
        line = len(_LINE_END.split(text[: text.index("\0")]))
        raise InvalidInput(
            f"line {line} has a NUL byte: remove it, or pass --encoding if this is not {encoding}"
        )
    # Files that were joined have a mark on later lines too, and DOS ends a file with Ctrl-Z.
    return [line.lstrip("\ufeff") for line in _LINE_END.split(text.removesuffix("\x1a"))]


def _unmarked(data: bytes) -> str:
    """UTF-16 shows in the zero halves of its ASCII characters, all on one side."""
    even, odd = data[0:4096:2], data[1:4096:2]
    for high, low, name in ((odd, even, "UTF-16-LE"), (even, odd, "UTF-16-BE")):
        if high.count(0) > max(1, len(high) / 4, 4 * low.count(0)):
            return name
    return "UTF-8"
