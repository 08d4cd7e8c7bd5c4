"""Reads NumPy's .npy and .npz files. Nothing is ever unpickled."""

import io
import tokenize
import zipfile
import zlib
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from tritonq.cli.reading.names import choose, target_for_unnamed
from tritonq.cli.reading.source import Contents, Hints, Target
from tritonq.core.errors import InvalidInput, TritonqError

_DAMAGE = (
    ValueError,
    EOFError,
    SyntaxError,
    RuntimeError,
    zipfile.BadZipFile,
    zlib.error,
    tokenize.TokenError,
)


def read_arrays(file: Path | bytes, targets: Sequence[Target], hints: Hints) -> Contents:
    """Reads either format. A .npy file is memory-mapped, so only the block being uploaded is in memory."""
    try:
        with file.open("rb") if isinstance(file, Path) else io.BytesIO(file) as stream:
            start = stream.read(6)
            stream.seek(0)
            if start.startswith(b"PK"):
                return _archive(np.load(stream, allow_pickle=False), targets, hints)
            if start != b"\x93NUMPY":
                raise InvalidInput("it is no .npy or .npz file: save it with numpy.save, or pass --format")
            array = np.load(file, "r") if isinstance(file, Path) else np.load(stream, allow_pickle=False)
            return Contents({target_for_unnamed(targets, hints, "a .npy file").name: array})
    except TritonqError:
        raise
    except MemoryError:
        raise InvalidInput("its arrays do not fit in memory: split it, or use .npy") from None
    except _DAMAGE as error:
        if "object" in str(error).lower():
            raise InvalidInput(
                "it holds Python objects, which only pickle can read: save text with dtype=str, and rows "
                "of different shapes as JSON Lines"
            ) from None
        raise InvalidInput(f"it is damaged or cut short ({str(error)[:120]}): save it again") from None


def _archive(archive: np.lib.npyio.NpzFile, targets: Sequence[Target], hints: Hints) -> Contents:
    names = archive.files
    if names == ["arr_0"] and not hints.columns:  # numpy.savez was given no name.
        choice = {target_for_unnamed(targets, hints, "its array"): [0]}
    else:
        choice = choose(names, targets, hints, "array")
    inputs = {}
    for target, (first, *others) in choice.items():
        if others:
            raise InvalidInput(f"--column: input {target.name!r} can take only one array")
        inputs[target.name] = archive[names[first]]
        if not isinstance(inputs[target.name], np.ndarray):
            raise InvalidInput(f"{names[first]!r} in it is no array: save the file with numpy.savez")
    return Contents(inputs)
