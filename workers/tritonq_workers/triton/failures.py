"""What a failed call means. This is the only place that reads Triton's and gRPC's messages."""

from dataclasses import dataclass
from enum import Enum, auto

_LONGEST_MESSAGE = 2000


class Cause(Enum):
    OUTAGE = auto()
    """The call did not reach a replica that could serve it."""
    BUSY = auto()
    """The replica is up, and asks us to come back later."""
    DECLINED = auto()
    """The model or a proxy asks us to come back later, which may concern only this chunk."""
    CUT_OFF = auto()
    """The connection broke with the call in flight. The call may have killed Triton."""
    MODEL_DEAD = auto()
    """The model's own process is dead. The call may have killed it."""
    MISSING = auto()
    """The replica does not have this model version."""
    INVALID = auto()
    """Triton or the model refuses the request as it is."""
    TOO_LARGE = auto()
    """Out of memory: a smaller chunk may pass."""
    TIMEOUT = auto()
    FAULT = auto()
    """Any other error, which may or may not come again."""
    MALFORMED = auto()
    """The answer cannot be matched to the rows."""

    @property
    def is_transient(self) -> bool:
        """Whether this is only a reason to wait. It never counts against a row."""
        return self in (Cause.OUTAGE, Cause.BUSY, Cause.DECLINED)

    @property
    def is_crash(self) -> bool:
        return self in (Cause.CUT_OFF, Cause.MODEL_DEAD)


@dataclass(frozen=True)
class Failure:
    cause: Cause
    message: str
    step: int = 0
    """In a sequence, which step failed."""
    status: str | None = None
    """The name of the gRPC status, if there was one."""

    @property
    def job_error_code(self) -> str:
        return "invalid_input" if self.cause is Cause.INVALID else "model_error"

    @property
    def fails_whole_batch(self) -> bool:
        """Whether a Python model has raised, which fails every request that Triton batched with this one."""
        return "failed to process the request(s)" in self.message.lower()

    @property
    def breaks_gpu(self) -> bool:
        """Whether this is one of the CUDA errors after which every request fails."""
        signs = ("device-side assert", "illegal memory access", "unspecified launch failure")
        return any(sign in self.message.lower() for sign in signs)


class TritonError(Exception):
    def __init__(self, failure: Failure) -> None:
        super().__init__(failure.message)
        self.failure = failure


_NEVER_SENT = ("failed to connect", "dns resolution", "errors resolving", "server not ready", "is restricted")
_CUT_OFF = (
    "socket closed",
    "connection reset",
    "broken pipe",
    "stream removed",
    "end of tcp stream",
    "cancelling all calls",
    "goaway",
    "recvmsg",
    "sendmsg",
)


def classify(code: str | None, message: str) -> Failure:
    """`code` is the name of a gRPC status, or None for an error inside a stream."""
    shown = message.strip()[:_LONGEST_MESSAGE] or str(code)
    return Failure(_cause(code, message.lower()), shown, status=code)


def _cause(code: str | None, text: str) -> Cause:
    def says(*signs: str) -> bool:
        return any(sign in text for sign in signs)

    if says("stub process") and says("not healthy", "unhealthy"):
        return Cause.MODEL_DEAD
    if code in ("UNAUTHENTICATED", "PERMISSION_DENIED") or (code == "UNAVAILABLE" and says(*_NEVER_SENT)):
        return Cause.OUTAGE
    if code in ("UNAVAILABLE", "UNKNOWN", "CANCELLED") and says(*_CUT_OFF):
        return Cause.CUT_OFF
    if says("exceeds maximum queue size", "request timeout expired"):
        return Cause.BUSY
    if code in ("UNAVAILABLE", "CANCELLED"):
        return Cause.DECLINED
    if code in ("NOT_FOUND", "UNIMPLEMENTED") or says("request for unknown model"):
        return Cause.MISSING
    if code == "DEADLINE_EXCEEDED":
        return Cause.TIMEOUT
    if code == "RESOURCE_EXHAUSTED" or says("out of memory", "memoryerror", "failed to allocate"):
        return Cause.TOO_LARGE
    # A sequence that idled out is refused as invalid, but a replay mends it.
    if code == "INVALID_ARGUMENT" and not says("must specify the start flag"):
        return Cause.INVALID
    return Cause.FAULT
