"""What a failed call means. This is the only place that reads Triton's and gRPC's messages."""

from dataclasses import dataclass
from enum import Enum, auto

LONGEST_MESSAGE = 2000
_RESTRICTED, _UNKNOWN_MODEL = "is restricted", "Request for unknown model"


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


class ProcessorFault(Enum):
    """How a processor failed. The first three count as a refusal of the chunk."""

    RAISED = auto()
    HUNG = auto()
    CRASHED = auto()
    UNUSABLE = auto()
    """Its answer is not what it has declared."""
    NOT_LOADED = auto()
    """Its process could not be started, which is no chunk's fault."""


@dataclass(frozen=True)
class Failure:
    cause: Cause
    message: str
    step: int = 0
    """In a sequence, which step failed."""
    status: str | None = None
    """The name of the gRPC status, if there was one. An HTTP error has the one that means the same."""
    from_proxy: bool = False
    """It is an HTTP proxy's own page, which does not say whether Triton got the call."""
    in_processor: ProcessorFault | None = None
    """Set if the chunk failed in the worker's processor, which says nothing about Triton."""

    @property
    def lost_process(self) -> bool:
        """Whether it cost a processor's process, as each further try of the row at fault will."""
        return self.in_processor in (ProcessorFault.HUNG, ProcessorFault.CRASHED)

    @property
    def job_error_code(self) -> str:
        return "invalid_input" if self.cause is Cause.INVALID and not self.lost_process else "model_error"

    @property
    def is_forbidden(self) -> bool:
        """Whether Triton or a proxy keeps this method from us."""
        statuses = ("UNAUTHENTICATED", "PERMISSION_DENIED", "UNIMPLEMENTED")
        return self.status in statuses or _RESTRICTED in self.message

    @property
    def is_from_triton(self) -> bool:
        """Whether this is how Triton itself refuses an unknown model or a restricted method."""
        texts = (_RESTRICTED, _UNKNOWN_MODEL)
        return self.status in ("NOT_FOUND", "INVALID_ARGUMENT") or any(t in self.message for t in texts)

    @property
    def is_answer(self) -> bool:
        """Whether the call was refused, as opposed to lost on its way there or back."""
        lost = self.status in (None, "UNAVAILABLE", "CANCELLED", "DEADLINE_EXCEEDED") or self.cause.is_crash
        return self.is_from_triton or not lost

    @property
    def is_ambiguous(self) -> bool:
        """Whether several of Triton's namespaces have a model of the name in question."""
        return "model namespace must be provided" in self.message

    @property
    def fails_whole_batch(self) -> bool:
        """Whether a Python model has raised, which fails every request that Triton batched with this one."""
        return "failed to process the request(s)" in self.message.lower()

    @property
    def concerns_shared_memory(self) -> bool:
        """Whether Triton refuses a request's region. The Python backend's own pool is another matter."""
        return "shared memory" in self.message.lower() and self.cause is not Cause.TOO_LARGE

    @property
    def is_output_too_large(self) -> bool:
        """Whether an output did not fit its place in shared memory."""
        return "bytes to hold the results" in self.message

    @property
    def breaks_gpu(self) -> bool:
        """Whether this is one of the CUDA errors after which every request fails."""
        signs = ("device-side assert", "illegal memory access", "unspecified launch failure")
        return not self.in_processor and any(sign in self.message.lower() for sign in signs)


class TritonError(Exception):
    def __init__(self, failure: Failure) -> None:
        super().__init__(failure.message)
        self.failure = failure


_NEVER_SENT = ("failed to connect", "dns resolution", "errors resolving", "server not ready", _RESTRICTED)
_SHUTTING_DOWN = "grpc server is shutting down and has stopped accepting new requests"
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
_ENVOY_RESET = "disconnect/reset before headers"
_ENVOY_NEVER_SENT = ("connection failure", "connection timeout")
_ENVOY_CUT_OFF = ("connection termination", "remote reset")
_OUT_OF_MEMORY = (
    "out of memory",  # CUDA and PyTorch
    "memoryerror",  # Python and NumPy
    "failed to allocate",  # Triton and ONNX Runtime
    "oom when allocating",  # TensorFlow
    "_status_alloc_failed",  # cuBLAS, cuDNN and their relatives
    "failed to increase the shared memory pool size",  # The Python backend
    "can't allocate memory",  # PyTorch on a CPU
    "bad_alloc",  # C++
)


CANCELED = Failure(Cause.BUSY, "the call was canceled")
STREAM_ENDED = Failure(Cause.FAULT, "the stream ended before its last response")
CONNECTION_CLOSED = Failure(Cause.OUTAGE, "the worker closed its connection, which was silent or out of use")


def classify(code: str | None, message: str) -> Failure:
    """`code` is the name of a gRPC status, or None for an error inside a stream."""
    if code in ("UNAVAILABLE", "UNKNOWN", "CANCELLED") and "Channel closed!" in message:
        return CONNECTION_CLOSED
    shown = message.strip()[:LONGEST_MESSAGE] or str(code)
    return Failure(_cause(code, message.lower()), shown, status=code)


def _cause(code: str | None, text: str) -> Cause:
    def says(*signs: str) -> bool:
        return any(sign in text for sign in signs)

    if says("stub process") and says("not healthy", "unhealthy"):
        return Cause.MODEL_DEAD
    if code in ("UNAUTHENTICATED", "PERMISSION_DENIED") or (code == "UNAVAILABLE" and says(*_NEVER_SENT)):
        return Cause.OUTAGE
    if code in ("UNAVAILABLE", None) and says(_SHUTTING_DOWN):
        return Cause.OUTAGE
    if code == "UNAVAILABLE" and says(_ENVOY_RESET):
        # Envoy begins every such text alike, and its "reset reason" tells whether Triton got the call.
        if says(*_ENVOY_NEVER_SENT):
            return Cause.OUTAGE
        return Cause.CUT_OFF if says(*_ENVOY_CUT_OFF) else Cause.DECLINED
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
    if code == "RESOURCE_EXHAUSTED" or says(*_OUT_OF_MEMORY, "--http-max-input-size"):
        return Cause.TOO_LARGE
    # A sequence that idled out is refused as invalid, but a replay mends it.
    if code == "INVALID_ARGUMENT" and not says("must specify the start flag"):
        return Cause.INVALID
    return Cause.FAULT
