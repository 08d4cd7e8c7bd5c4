"""Turns a text file's bytes into its lines."""

import json
import re

from tritonq.core.errors import InvalidInput

_MARKED = {"utf-8-sig": "UTF-8", "utf-16": "UTF-16", "utf-32": "UTF-32"}
"""What `json.detect_encoding` answers for a byte-order mark. Its other answers are guesses."""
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
    """Returns the lines. A byte-order mark overrides `encoding`."""
    for start, problem in _NOT_TEXT.items():
        if data.startswith(start):
            raise InvalidInput(problem)
    encoding = _MARKED.get(json.detect_encoding(data)) or encoding or _unmarked(data)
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
    """Recognizes UTF-16 by the zero bytes of its ASCII characters, which are all at even or odd offsets.

    json, charset-normalizer and chardet are not used for this: each silently misreads some such files.
    """
    even, odd = data[0:4096:2], data[1:4096:2]
    for high, low, name in ((odd, even, "UTF-16-LE"), (even, odd, "UTF-16-BE")):
        if high.count(0) > max(1, len(high) / 4, 4 * low.count(0)):
            return name
    return "UTF-8"
