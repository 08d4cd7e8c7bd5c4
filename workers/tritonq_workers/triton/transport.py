"""How Triton is called. Every method reports a failure by raising `TritonError`."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, Protocol, TypeVar, runtime_checkable

from google.protobuf.json_format import MessageToDict

from tritonq.core.tensors import Array
from tritonq_workers.planning.spec import ModelSpec
from tritonq_workers.triton.region import Region

T_co = TypeVar("T_co", covariant=True)
Headers = tuple[tuple[str, str], ...]
CANCEL_GRACE_SECONDS = 0.3
"""A younger call is not canceled. Triton before 2.53 can crash if a cancellation meets the answer."""


class InferRequest(NamedTuple):
    model: str
    version: str
    outputs: Sequence[str]
    parameters: Mapping[str, bool | int | float | str]
    headers: Headers = ()
    inputs: Sequence[Mapping[str, Array]] = ()
    """The parts of the inputs, which are sent joined along axis 0."""
    class_count: Mapping[str, int] = {}
    """The outputs to be given as their top classes, and how many. `outputs` names them too."""
    spec: ModelSpec | None = None
    """The model's tensors. Only a request that has them may go through shared memory."""
    batches: int = 1
    """More than one makes it a burst: its rows go to Triton as that many equal requests."""


class InferResponse(NamedTuple):
    outputs: dict[str, Array]
    parameters: dict[str, Any]


class SharedMemoryResponse(InferResponse):
    """The answer to a request that went through shared memory."""


class Pending(Protocol[T_co]):
    """A call that has been sent. It needs no thread while it waits."""

    def result(self) -> T_co: ...

    def done(self) -> bool: ...

    def cancel(self) -> None: ...

    def on_done(self, callback: Callable[[], object]) -> None: ...


class Stream(Protocol):
    """Requests that reach Triton in order, and their responses. Any thread may call `cancel`."""

    def send(self, request: InferRequest) -> None: ...

    def receive(self) -> InferResponse: ...

    def cancel(self) -> None: ...

    def close(self) -> None: ...


class Transport(Protocol):
    """A connection to one Triton server."""

    def infer(self, request: InferRequest, timeout: float) -> Pending[InferResponse]: ...

    def open_stream(self, headers: Headers, timeout: float) -> Stream: ...

    def manage(self, method: str, fields: Mapping[str, Any], timeout: float) -> Pending[Any]:
        """Calls another method of Triton's protocol, such as "ModelConfig". It gives a protobuf message."""

    def reconnect(self) -> None:
        """Replaces the connection. Its calls fail as in an outage, and so does any call after `close`."""

    def close(self) -> None: ...


@runtime_checkable
class SharesMemory(Protocol):
    """A transport that can pass tensors through shared memory."""

    region: Region | None
    """The region that the server has registered. The transport clears this when the server has lost it."""


def as_json(message: Any) -> dict[str, Any]:
    described: dict[str, Any] = MessageToDict(message, preserving_proto_field_name=True)
    return described
