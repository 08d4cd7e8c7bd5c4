"""Real text that every machine has: the docstrings of its Python standard library."""

import ast
import sys
import sysconfig
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

_Definition = ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef
# These are applications and data tables, where nobody would search for a function.
_SKIPPED = {"distutils", "encodings", "idlelib", "lib2to3", "pydoc_data", "tkinter", "turtle", "turtledemo"}
_MIN_WORDS, _MAX_WORDS = 4, 60


class Entry(NamedTuple):
    name: str
    """Such as `shutil.rmtree`."""
    summary: str
    """The first paragraph of its docstring, on one line."""


def docstring_summaries(count: int = 2000) -> list[Entry]:
    """Returns up to `count` distinct summaries, in the order of their names.

    Functions and classes are taken first, then methods. The source is parsed; nothing is imported.
    """
    by_summary: dict[str, tuple[int, Entry]] = {}
    for module, file in _source_files():
        try:
            tree = ast.parse(file.read_bytes())
        except (OSError, SyntaxError):
            continue
        for depth, entry in _entries(module, tree, 0):
            by_summary.setdefault(entry.summary, (depth, entry))
    return sorted(entry for _, entry in sorted(by_summary.values())[:count])


def _source_files() -> Iterator[tuple[str, Path]]:
    root = Path(sysconfig.get_path("stdlib"))
    for top in sorted(sys.stdlib_module_names - _SKIPPED):
        for file in [*root.glob(f"{top}.py"), *sorted((root / top).rglob("*.py"))]:
            parts = [part for part in file.relative_to(root).with_suffix("").parts if part != "__init__"]
            if not any(part.startswith("_") or part in ("test", "tests") for part in parts):
                yield ".".join(parts), file


def _entries(owner: str, node: ast.Module | ast.ClassDef, depth: int) -> Iterator[tuple[int, Entry]]:
    for child in node.body:
        if not isinstance(child, _Definition) or child.name.startswith("_"):
            continue
        name = f"{owner}.{child.name}"
        words = (ast.get_docstring(child) or "").partition("\n\n")[0].split()
        if len(words) >= _MIN_WORDS:
            yield depth, Entry(name, " ".join(words[:_MAX_WORDS]))
        if isinstance(child, ast.ClassDef):
            yield from _entries(name, child, depth + 1)
