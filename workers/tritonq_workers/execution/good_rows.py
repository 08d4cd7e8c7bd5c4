"""Remembers a row that each model has answered. Sending it again tells a broken replica from a bad row.

A row is a user's data, so it stays in the process's memory. It goes to Redis only when others need it.
"""

import contextlib
import math
from dataclasses import dataclass

from msgspec import DecodeError, Struct, msgpack

from tritonq.core.codec import Piece
from tritonq.core.errors import QueueFull, StoreUnavailable
from tritonq.core.record import JobRecord
from tritonq.core.settings import MIB
from tritonq.core.tensors import total_size
from tritonq.store import catalog, health
from tritonq.store.connection import Connection
from tritonq.store.health import ModelVersion
from tritonq_workers.execution.calls import Call, CallContext
from tritonq_workers.execution.slow_models import SlowModels
from tritonq_workers.planning.chunks import Chunk, ChunkKind, ClaimedJob, Clock, Segment
from tritonq_workers.planning.spec import ModelSpec
from tritonq_workers.triton.transport import InferRequest

_LARGEST_ROW = 4 * MIB
_REPLACE_AFTER_SECONDS = 60.0
_SHARING_SECONDS = 1.5
"""How long the other workers may take to see that a row is wanted."""
_ASK_AGAIN_SECONDS = 20.0
_PROBE_DEADLINE_SECONDS = 3600.0


class GoodRow(Struct):
    inputs_taken: str
    """What the model took when it answered. A new configuration may refuse the row."""
    kind: str
    rows: int
    tensors: bytes
    outputs: list[str]
    parameters: dict[str, bool | int | float | str]

    def request(self, spec: ModelSpec) -> InferRequest:
        return InferRequest(spec.name, spec.version, self.outputs, self.parameters)

    def chunk(self, clock: Clock) -> Chunk:
        no_job = ClaimedJob(JobRecord(), (), clock() + _PROBE_DEADLINE_SECONDS, clock)
        tensors = dict(Piece.decode(self.tensors).tensors)
        return Chunk(ChunkKind[self.kind], [Segment(no_job, 0, self.rows, tensors)])


@dataclass
class _Remembered:
    row: GoodRow
    seconds: float = math.inf
    """How long its call took."""
    at: float = -math.inf


class GoodRows:
    def __init__(self, redis: Connection, clock: Clock, slow_models: SlowModels) -> None:
        self._redis, self._clock, self._slow_models = redis, clock, slow_models
        self._rows: dict[tuple[str, str], _Remembered] = {}
        self._asked_at: dict[tuple[str, str], float] = {}

    def remember(self, call: Call) -> None:
        """Keeps the first row of a call that was answered. Recent and quick calls make the best probes."""
        spec, seconds = call.context.spec, call.heard_at - call.sent_at
        self._slow_models.note_answer(spec)
        old = self._rows.get((spec.name, spec.version))
        if old and seconds > old.seconds / 2 and call.heard_at - old.at < _REPLACE_AFTER_SECONDS:
            return
        if row := _first_row(call.as_sent.context, call.as_sent.chunk):
            self._rows[spec.name, spec.version] = _Remembered(row, seconds, call.heard_at)

    def find(self, spec: ModelSpec) -> GoodRow | None:
        """Returns this process's row, or else one that another worker has shared."""
        of = ModelVersion(spec.name, spec.version)
        known = self._rows.get(of)
        if known and known.row.inputs_taken == _inputs_taken(spec):
            return known.row
        self._rows.pop(of, None)
        with contextlib.suppress(StoreUnavailable, DecodeError):
            data = health.shared_good_row(self._redis, of)
            if data and (row := msgpack.decode(data, type=GoodRow)).inputs_taken == _inputs_taken(spec):
                self._rows[of] = _Remembered(row)
                return row
        return None

    def ask_others(self, spec: ModelSpec) -> float:
        """Asks the other worker processes to share a row. Returns the time by which they will have."""
        of = ModelVersion(spec.name, spec.version)
        if self._clock() - self._asked_at.get(of, -math.inf) > _ASK_AGAIN_SECONDS:
            with contextlib.suppress(StoreUnavailable, QueueFull):
                if sum(worker.processes for worker in catalog.workers(self._redis).values()) > 1:
                    health.ask_for_good_row(self._redis, of)
                    self._asked_at[of] = self._clock()
        return self._asked_at.get(of, -math.inf) + _SHARING_SECONDS

    def share(self, of: ModelVersion) -> None:
        if known := self._rows.get(of):
            health.share_good_row(self._redis, of, msgpack.encode(known.row))

    def doubt(self, spec: ModelSpec) -> None:
        """Lets the next answer replace a row that has failed, in case the row itself has gone bad."""
        if known := self._rows.get((spec.name, spec.version)):
            known.at = -math.inf

    def forget(self, spec: ModelSpec) -> None:
        self._rows.pop((spec.name, spec.version), None)
        with contextlib.suppress(StoreUnavailable):
            health.drop_good_row(self._redis, ModelVersion(spec.name, spec.version))


def _first_row(context: CallContext, chunk: Chunk) -> GoodRow | None:
    row = chunk.segments[0] if chunk.kind is ChunkKind.WHOLE else chunk.segments[0].cut(0, 1)
    if total_size(row.tensors) > _LARGEST_ROW:
        return None
    outputs, parameters = list(context.request.outputs), dict(context.request.parameters)
    tensors = Piece(row.tensors).encode()
    return GoodRow(_inputs_taken(context.spec), chunk.kind.name, row.size, tensors, outputs, parameters)


def _inputs_taken(spec: ModelSpec) -> str:
    spec = spec.wrapped or spec
    return f"{spec.max_batch_size} {spec.decoupled} {', '.join(map(str, spec.inputs.values()))}"
