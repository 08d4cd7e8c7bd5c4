"""Writes a job's result part by part, so that its size does not matter."""

import contextlib
import os
import secrets
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

from tritonq.cli.writing.arrays import write_npy, write_npz
from tritonq.cli.writing.json_lines import write_json_lines
from tritonq.cli.writing.outcome import Outcome
from tritonq.core.errors import InvalidInput, TritonqError

STDOUT = Path("-")
_WRITERS = {".npy": write_npy, ".npz": write_npz, ".jsonl": write_json_lines, ".ndjson": write_json_lines}


def check_destination(path: Path) -> None:
    """What can be known before the job has run."""
    if path == STDOUT:
        return
    if path.suffix.lower() not in _WRITERS:
        raise InvalidInput(f"cannot write {path}: end its name in .npy, .npz or .jsonl")
    folder = Path(os.path.realpath(path)).parent
    if not os.access(folder / ".", os.W_OK) or not folder.is_dir():
        raise InvalidInput(f"cannot write {path}: the folder {folder} is missing or read-only")
    if path.is_dir():
        raise InvalidInput(f"cannot write {path}: it is a folder")


def write_file(path: Path, outcome: Outcome) -> None:
    try:
        with _whole_or_nothing(path) as file:
            _WRITERS.get(path.suffix.lower(), write_json_lines)(file, outcome)
    except BrokenPipeError:
        raise  # The reader has had enough, and Typer leaves quietly.
    except OSError as error:
        raise TritonqError(f"cannot write {path}: {error.strerror}") from None


@contextlib.contextmanager
def _whole_or_nothing(path: Path) -> Iterator[BinaryIO]:
    if path == STDOUT:
        yield sys.stdout.buffer
        sys.stdout.buffer.flush()
        return
    path = Path(os.path.realpath(path))
    draft = path.with_name(f".tritonq-{secrets.token_hex(4)}.part")
    try:
        with draft.open("xb") as file:
            if path.exists():
                draft.chmod(path.stat().st_mode)
            yield file
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)
