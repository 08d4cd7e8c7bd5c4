"""Cuts a job's columns into blocks."""

from bisect import bisect_left
from collections.abc import Iterator, Sequence
from itertools import accumulate, pairwise
from typing import Any

import numpy as np

from tritonq.client.inputs import Matrix
from tritonq.core.codec import BLOCK_BYTES, SORTABLE_ROWS, Block, SequenceId
from tritonq.core.errors import InvalidInput
from tritonq.core.settings import MIB, ClientSettings
from tritonq.core.tensors import Array, Column, row_sizes, total_size

LARGEST_ROW = 256 * MIB
_LARGEST_SHARED = 64 * MIB
_LARGE_INPUT = 64 * MIB
"""A larger input of plain numbers gets blocks of twice the size, since each block has a fixed cost."""
_RAGGED_FRAMING = 64
_MOST_CUTS = 1024
_Ids = Sequence[SequenceId]


class Upload:
    """A job's input, checked against the limits and laid out in blocks that are encoded one at a time."""

    def __init__(
        self,
        columns: dict[str, Column],
        settings: ClientSettings,
        sequence_ids: _Ids | None = None,
        shared: dict[str, Array] | None = None,
    ) -> None:
        self._columns, self._shared, self._matrix = columns, shared, type(columns) is Matrix
        lengths = set(map(len, columns.values()))
        self.rows = max(lengths)
        self.lengths = {name: len(column) for name, column in columns.items()} if len(lengths) > 1 else None
        """Each input's row count, if they differ. Only a model that takes its input whole accepts that."""
        if self.rows == 0:
            raise InvalidInput("the job has zero rows: a model needs at least one")
        _check("rows", self.rows, settings.max_job_rows, "max_job_rows")
        _check("inputs", len(columns), settings.max_tensors, "max_tensors")

        self._order: Array | None = None
        self._sequences: Sequence[tuple[SequenceId, int, int]] = ()
        if sequence_ids is not None:
            self._gather_sequences(sequence_ids)
        dense = [c.nbytes for c in columns.values() if isinstance(c, np.ndarray) and not c.dtype.hasobject]
        if len(dense) == len(columns) and not self.lengths and sequence_ids is None:
            self.bytes = sum(dense)
            _check("bytes", self.bytes, settings.max_job_bytes, "max_job_bytes")
            self.starts = self._usual_starts = self._even_starts(BLOCK_BYTES)
            if self.bytes > _LARGE_INPUT:
                self.starts = self._even_starts(2 * BLOCK_BYTES)
        else:
            sizes = self._sizes()
            self.bytes = int(sizes.sum())
            _check("bytes", self.bytes, settings.max_job_bytes, "max_job_bytes")
            self.starts = self._usual_starts = self._sized_starts(sizes)
        if shared:
            self.bytes += _shared_bytes(shared, columns)
            _check("inputs", len(columns) + len(shared), settings.max_tensors, "max_tensors")
            _check("bytes", self.bytes, settings.max_job_bytes, "max_job_bytes")

    @property
    def cuts(self) -> list[int]:
        """Positions at which the job can be divided without dividing a sequence."""
        stops = [stop for _, _, stop in self._sequences]
        return stops[:: -(len(stops) // _MOST_CUTS + 1)][::-1]

    def only_block(self) -> bytes:
        """Encodes an input that is one block and has no sequences."""
        return b"".join(Block(self._columns, None, (), self._shared, self._matrix).buffers())

    def blocks(self) -> Iterator[list[Any]]:
        """Encodes the blocks, each as a list of buffers."""
        return self._blocks(self.starts)

    def fingerprint_blocks(self) -> Iterator[list[Any]]:
        """Encodes the input in 1 MiB blocks, so that a job's fingerprint is the same in every release."""
        return self._blocks(self._usual_starts)

    def _blocks(self, starts: Sequence[int]) -> Iterator[list[Any]]:
        for start, stop in pairwise(starts):
            rows = None if self._order is None else self._order[start:stop]
            tensors = {name: _take(column, start, stop, rows) for name, column in self._columns.items()}
            first, last = (bisect_left(self._sequences, at, key=lambda s: s[1]) for at in (start, stop))
            shared = None if start else self._shared
            yield Block(tensors, rows, self._sequences[first:last], shared, self._matrix).buffers()

    def _gather_sequences(self, sequence_ids: _Ids) -> None:
        """Puts each sequence's steps next to each other, so that it is one span of positions."""
        if self.lengths or len(sequence_ids) != self.rows:
            rows = ", ".join(f"{len(column):,}" for column in self._columns.values())
            raise InvalidInput(
                f"sequence_ids needs one label a row, but has {len(sequence_ids):,} for {rows} rows"
            )
        numbers: dict[SequenceId, int] = {}
        sequence_of = np.array([numbers.setdefault(each, len(numbers)) for each in sequence_ids])
        if (np.diff(sequence_of) < 0).any():
            self._order = np.argsort(sequence_of, kind="stable")
        spans = pairwise(accumulate(np.bincount(sequence_of).tolist(), initial=0))
        self._sequences = [(sequence_id, *span) for sequence_id, span in zip(numbers, spans, strict=True)]

    def _sizes(self) -> Array:
        sizes = np.zeros(self.rows, np.int64)
        for column in self._columns.values():
            sizes[: len(column)] += row_sizes(column) + (_RAGGED_FRAMING if isinstance(column, list) else 0)
        return sizes if self._order is None else sizes[self._order]

    def _even_starts(self, block_bytes: int) -> list[int]:
        row_bytes = self.bytes // self.rows
        _check_row(row_bytes)
        fit = max(1, block_bytes // max(1, row_bytes))
        if fit >= self.rows:
            return [0, self.rows]
        # Usual batch sizes divide a multiple of 64, so that few chunks straddle two blocks.
        return [*range(0, self.rows, fit - fit % 64 if fit > 512 else fit), self.rows]

    def _sized_starts(self, sizes: Array) -> list[int]:
        _check_row(int(sizes.max()))
        ends, starts = np.cumsum(sizes), [0]
        while (start := starts[-1]) < self.rows:
            fits = int(np.searchsorted(ends, ends[start] - sizes[start] + BLOCK_BYTES, side="right"))
            starts.append(min(max(fits, start + 1), self.rows if self.lengths else start + SORTABLE_ROWS))
        return starts


def _take(column: Column, start: int, stop: int, rows: Array | None) -> Column:
    if rows is None:
        return column[start:stop]
    return [column[row] for row in rows] if isinstance(column, list) else column[rows]


def _shared_bytes(shared: dict[str, Array], columns: dict[str, Column]) -> int:
    for name in shared.keys() & columns.keys():
        raise InvalidInput(f"{name!r} is both an input and shared: give it in one place")
    if (size := total_size(shared)) > _LARGEST_SHARED:
        raise InvalidInput(
            f"the shared inputs have {size:,} bytes, over the limit of {_LARGEST_SHARED:,}: give each the "
            "value of one row"
        )
    return size


def _check(what: str, amount: int, limit: int, setting: str) -> None:
    if amount > limit:
        raise InvalidInput(
            f"the job has {amount:,} {what}, over the limit of {limit:,}: split it, or raise {setting}"
        )


def _check_row(size: int) -> None:
    if size > LARGEST_ROW:
        raise InvalidInput(
            f"a row has {size:,} bytes, over the limit of {LARGEST_ROW:,}: axis 0 must be rows"
        )
