"""Lets rows of different lengths share a chunk, by padding them to its longest and trimming the outputs.

Rows are padded only as a chunk is sent. So a row that is too long for the model does not make its
neighbours too long as well, once a search has parted them.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace

import numpy as np

from tritonq.core.tensors import Array, bytes_array, size_of
from tritonq.core.text import did_you_mean
from tritonq_workers.planning.chunks import Chunk, ChunkKind, Segment
from tritonq_workers.planning.spec import ModelSpec, TensorSpec
from tritonq_workers.planning.validation import JobRejected, convert
from tritonq_workers.planning.view import misconfigured
from tritonq_workers.settings import ModelSettings


class Untrimmable(Exception):
    """An output is not as long as the padded input, so no row's part of it is known."""


class Padding:
    """Each padded input and trimmed output varies along its first dim of -1."""

    def __init__(self, spec: ModelSpec, settings: ModelSettings) -> None:
        """Raises `JobRejected` if the settings do not fit the model."""
        model = spec.shown_name
        self._axes = {name: _axis(model, "pad", name, spec.inputs) for name in settings.pad}
        self._trimmed_axes = {name: _axis(model, "trim", name, spec.outputs) for name in settings.trim}
        self._fillers = {name: _filler(model, spec.inputs[name], v) for name, v in settings.pad.items()}

    @classmethod
    def of(cls, spec: ModelSpec, settings: ModelSettings) -> Padding | None:
        return cls(spec, settings) if settings.pad else None

    def length(self, segment: Segment) -> int:
        """Returns the length of the segment's rows, which is that of the first padded input that it has."""
        tensors = segment.tensors
        return next((tensors[name].shape[axis] for name, axis in self._axes.items() if name in tensors), 0)

    def shapes(self, segment: Segment) -> object:
        """Returns what the rows of one chunk must have in common."""
        return tuple([(name, self._shape(name, array, -1)[1:]) for name, array in segment.tensors.items()])

    def within(self, chunks: Iterable[Chunk], most_bytes: int) -> Iterator[Chunk]:
        """Divides the chunks that padding would take over the limit, as one very long row can."""
        for chunk in chunks:
            kept: list[Segment] = []
            rows, widest = 0, dict[str, float]()
            for segment in chunk.segments:
                own = {name: size_of(array) / segment.size for name, array in segment.tensors.items()}
                widest = {name: max(size, widest.get(name, 0)) for name, size in own.items()}
                if kept and (rows + segment.size) * math.fsum(widest.values()) > most_bytes:
                    yield Chunk(ChunkKind.BATCH, kept)
                    kept, rows, widest = [], 0, own
                kept.append(segment)
                rows += segment.size
            yield Chunk(ChunkKind.BATCH, kept)

    def pad(self, chunk: Chunk) -> Chunk:
        longest = {
            name: max(segment.tensors[name].shape[axis] for segment in chunk.segments)
            for name, axis in self._axes.items()
            if name in chunk.segments[0].tensors
        }
        segments = [
            replace(
                s, tensors=s.tensors | {n: self._padded(n, s.tensors[n], to) for n, to in longest.items()}
            )
            for s in chunk.segments
        ]
        return replace(chunk, segments=segments)

    def trim(
        self, chunk: Chunk, answers: Sequence[tuple[Segment, dict[str, Array]]]
    ) -> list[tuple[Segment, dict[str, Array]]]:
        """Cuts the answers for a chunk back to their rows' own lengths. Their segments are not padded."""
        longest, trimmed = max(map(self.length, chunk.segments)), []
        for segment, outputs in answers:
            own = dict(outputs)
            for name in self._trimmed_axes.keys() & outputs.keys():
                axis, array = self._trimmed_axes[name], outputs[name]
                if array.shape[axis : axis + 1] != (longest,):
                    raise Untrimmable(
                        f"output {name!r} has rows of shape {list(array.shape[1:])} for an input of length "
                        f"{longest}, so it cannot be trimmed: take it out of `trim` in the workers' settings"
                    )
                own[name] = array[(slice(None),) * axis + (slice(self.length(segment)),)]
            trimmed.append((segment, own))
        return trimmed

    def _shape(self, name: str, array: Array, length: int) -> tuple[int, ...]:
        axis = self._axes.get(name)
        return array.shape if axis is None else (*array.shape[:axis], length, *array.shape[axis + 1 :])

    def _padded(self, name: str, array: Array, length: int) -> Array:
        axis = self._axes[name]
        if not (missing := length - array.shape[axis]):
            return array
        return np.concatenate(
            [array, np.broadcast_to(self._fillers[name], self._shape(name, array, missing))], axis
        )


def _axis(model: str, setting: str, name: str, tensors: Mapping[str, TensorSpec]) -> int:
    """Returns the tensor's first variable axis, counting the batch axis."""
    if name not in tensors:
        hint = did_you_mean(name, tensors) or f" (it has {', '.join(tensors)})"
        raise misconfigured(model, f"`{setting}` names {name!r}, which the model lacks{hint}")
    if -1 not in tensors[name].dims:
        raise misconfigured(model, f"`{setting}` names {tensors[name]}, which has no variable axis")
    return 1 + tensors[name].dims.index(-1)


def _filler(model: str, wanted: TensorSpec, value: bool | int | float | str) -> Array:
    try:
        given = bytes_array([value.encode()], (1,)) if isinstance(value, str) else np.array([value])
        if given.dtype.hasobject == isinstance(value, str):  # An int of over 64 bits is an object too.
            return convert(given, wanted, [0])
    except JobRejected:
        pass
    raise misconfigured(model, f"`pad` gives {value!r} for {wanted}, which cannot hold it")
