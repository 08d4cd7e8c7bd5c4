"""Reads a job's inputs from a file, as people really save them. What is ambiguous is refused."""

from __future__ import annotations

import sys
from collections.abc import Sequence
from pathlib import Path

from tritonq.cli.reading.arrays import read_arrays
from tritonq.cli.reading.decoding import decode
from tritonq.cli.reading.json_lines import read_json_lines
from tritonq.cli.reading.source import Contents, Format, Hints, Target
from tritonq.cli.reading.table import read_table
from tritonq.cli.reading.text import read_text
from tritonq.core.errors import InvalidInput

_SUFFIXES = {f".{each}": each for each in Format} | {".ndjson": Format.JSONL, ".tab": Format.TSV}
_READERS = {
    Format.TXT: read_text,
    Format.CSV: read_table,
    Format.TSV: read_table,
    Format.JSONL: read_json_lines,
}


def read_file(path: Path, targets: Sequence[Target], hints: Hints) -> Contents:
    """`targets` is empty for a model that no worker has seen. The path `-` is standard input."""
    piped = str(path) == "-"
    try:
        kind = hints.format or _SUFFIXES.get(path.suffix.lower())
        if kind is None:
            if not piped:
                path.stat()
            raise InvalidInput(f"its name does not tell its format: pass --format {'|'.join(Format)}")
        if kind in (Format.NPY, Format.NPZ):
            mappable = not piped and path.is_file()
            return read_arrays(path if mappable else _bytes(path, piped), targets, hints)
        contents = _READERS[kind](decode(_bytes(path, piped), hints.encoding), targets, hints)
        if not contents.lines:
            raise InvalidInput("it has no rows")
        return contents
    except OSError as error:
        raise InvalidInput(f"cannot read {path}: {error.strerror}") from None
    except InvalidInput as error:
        raise InvalidInput(f"{'standard input' if piped else path}: {error}") from None


def _bytes(path: Path, piped: bool) -> bytes:
    return sys.stdin.buffer.read() if piped else path.read_bytes()
