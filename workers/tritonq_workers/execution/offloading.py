"""Moves large output to the payload store before its commit."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from tritonq.store.leases import EncodedPiece
from tritonq.store.objects.storage import StorageFull, StorageRefused
from tritonq.store.objects.store import ObjectStore
from tritonq.store.payloads import SMALL_BYTES
from tritonq_workers.planning.chunks import ClaimedJob

_REFERENCE_BYTES = 256
"""About what a reference takes in Redis, so a smaller piece gains nothing by it."""


class Unwritten(NamedTuple):
    """The ids of the jobs whose output the payload store did not take, and their error."""

    jobs: set[str]
    code: str
    message: str


def offload(
    objects: ObjectStore, jobs: Mapping[str, ClaimedJob], pieces: Sequence[EncodedPiece]
) -> Unwritten | None:
    """Writes the pieces that do not belong in Redis, and gives each its reference as its data."""
    by_job: dict[str, list[EncodedPiece]] = defaultdict(list)
    for piece in pieces:
        if _is_large(piece, jobs[piece.span.job].record.rows):
            by_job[piece.span.job].append(piece)
    if not by_job:
        return None
    try:
        written = objects.write_outputs({job: [each.views for each in own] for job, own in by_job.items()})
    except (StorageFull, StorageRefused) as error:
        code = "store_full" if isinstance(error, StorageFull) else "store_refused"
        return Unwritten(set(by_job), code, f"{error}, and retry the job")
    for job, references in written.items():
        for piece, reference in zip(by_job[job], references, strict=True):
            piece.data, piece.grows = reference, False
    return None


def _is_large(piece: EncodedPiece, job_rows: int) -> bool:
    """Returns whether the piece belongs in the payload store."""
    size = len(piece.data)
    if piece.response:
        return size > SMALL_BYTES
    # A slow model gives a large result in small pieces, so this estimates the size of the whole result.
    return size > _REFERENCE_BYTES and size * job_rows / (piece.span.stop - piece.span.start) > SMALL_BYTES
