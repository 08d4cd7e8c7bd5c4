"""Calls Triton over gRPC."""

from __future__ import annotations

import queue
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import Future
from functools import partial
from typing import Any, TypeVar

import grpc
from tritonclient.grpc import service_pb2

from tritonq_workers.settings import ModelSettings
from tritonq_workers.triton.bursts import AllCalls, requests_in
from tritonq_workers.triton.credentials import Credentials
from tritonq_workers.triton.failures import (
    CANCELED,
    CONNECTION_CLOSED,
    STREAM_ENDED,
    Failure,
    TritonError,
    classify,
)
from tritonq_workers.triton.grpc import wire
from tritonq_workers.triton.grpc.internals import (
    LowLevelCalls,
    LowLevelStream,
    is_intercepted,
    says_channel_closed,
)
from tritonq_workers.triton.grpc.shared_memory import SharedMemoryCall
from tritonq_workers.triton.grpc.slots import Slot
from tritonq_workers.triton.inputs import RawInput, raw_inputs
from tritonq_workers.triton.region import Region
from tritonq_workers.triton.transport import Headers, InferRequest, InferResponse, Pending, Stream

T = TypeVar("T")
_SERVICE = "/inference.GRPCInferenceService/"
_COMPRESSION = {"gzip": grpc.Compression.Gzip, "deflate": grpc.Compression.Deflate}


class GrpcTransport:
    def __init__(self, address: str, authority: str, settings: ModelSettings) -> None:
        """`authority` is the `host:port` from the settings, which the server's certificate has to match."""
        self._credentials = Credentials(settings)
        self._open_channel = partial(_open_channel, address, authority, settings)
        self._connection = _Connection(self._open_channel())
        self.region: Region | None = None
        self._unsized: set[tuple[str, str]] = set()
        """The model versions that have given an output of another size than they declare."""

    def infer(self, request: InferRequest, timeout: float) -> Pending[InferResponse]:
        inputs = None
        if region := self.region:
            inputs = raw_inputs(request)
            outputs = not request.class_count and (request.model, request.version) not in self._unsized
            if filled := Slot.fill(region, request, inputs, outputs=outputs):
                slot, messages = filled
                calls = self._send(request, messages, timeout, list)
                return SharedMemoryCall(calls, slot, partial(self._send_again, request, timeout, region))
        return self._send_plain(request, timeout, inputs)

    def open_stream(self, headers: Headers, timeout: float) -> Stream:
        # Errors come with no status code. The header triton_grpc_error adds one, but crashes Triton 2.51.
        method, headers = self._connection.stream, self._credentials.headers() + headers
        try:
            return (_Stream if is_intercepted(method) else LowLevelStream)(method, timeout, headers)
        except ValueError as error:
            if not says_channel_closed(error):
                raise
            return _Stream(method, timeout, headers)  # Its first `receive` reports the closed channel.

    def manage(self, method: str, fields: Mapping[str, Any], timeout: float) -> _Pending:
        # With interceptors, Triton's generated stub crashes the process if the channel is closed.
        request = getattr(service_pb2, f"{method}Request")(**fields).SerializeToString()
        decode = getattr(service_pb2, f"{method}Response").FromString
        call = self._connection.channel.unary_unary(_SERVICE + method, response_deserializer=decode).future
        return _Pending(_start(call, request, timeout, self._credentials.headers()))

    def reconnect(self) -> None:
        old, self._connection = self._connection, _Connection(self._open_channel())
        old.channel.close()

    def close(self) -> None:
        self._connection.channel.close()

    def _send(
        self, request: InferRequest, messages: list[bytes], timeout: float, decode: Callable[[list[bytes]], T]
    ) -> Pending[T]:
        method, headers = self._connection.infer, self._credentials.headers() + request.headers
        if is_intercepted(method):
            calls = [_Pending(_start(method.future, each, timeout, headers)) for each in messages]
            return AllCalls(calls, decode)
        return LowLevelCalls(method, messages, timeout, headers, decode)

    def _send_plain(
        self, request: InferRequest, timeout: float, inputs: list[RawInput] | None = None
    ) -> Pending[InferResponse]:
        if request.batches == 1:
            messages = [wire.encode_request(request, inputs)]
        else:
            messages = [wire.encode_request(each) for each in requests_in(request)]
        return self._send(request, messages, timeout, wire.decode_responses)

    def _send_again(
        self, request: InferRequest, timeout: float, region: Region, refusal: Failure | None
    ) -> Pending[InferResponse]:
        if refusal is None:
            self._unsized.add((request.model, request.version))
        elif self.region is region:
            self.region = None
        return self._send_plain(request, timeout)


class _Connection:
    def __init__(self, channel: Any) -> None:
        self.channel = channel
        # These take requests that are already serialized.
        self.infer = channel.unary_unary(_SERVICE + "ModelInfer")
        self.stream = channel.stream_stream(_SERVICE + "ModelStreamInfer")


def _start(method: Any, request: Any, timeout: float, headers: Headers) -> Any:
    """Starts a call. If another thread has closed the channel, it returns one that has already failed."""
    try:
        rpc = method(request, timeout=timeout, metadata=headers)
    except ValueError as error:
        if not says_channel_closed(error):
            raise
        return _NeverSent()
    # gRPC's interceptors return that error as a failed call.
    return _NeverSent() if rpc.done() and says_channel_closed(rpc.exception()) else rpc


class _NeverSent(Future[None]):
    """Stands for a unary call or a stream on a closed channel."""

    def __init__(self) -> None:
        super().__init__()
        self.set_exception(TritonError(CONNECTION_CLOSED))

    def __iter__(self) -> Iterator[bytes]:
        self.result()
        return iter(())


class _Pending:
    def __init__(self, rpc: Any) -> None:
        self._rpc = rpc

    def result(self) -> Any:
        try:
            return self._rpc.result()
        except grpc.FutureCancelledError:
            raise TritonError(CANCELED) from None
        except grpc.RpcError as error:
            raise _translated(error) from None

    def done(self) -> bool:
        return bool(self._rpc.done())

    def cancel(self) -> None:
        self._rpc.cancel()

    def on_done(self, callback: Callable[[], object]) -> None:
        self._rpc.add_done_callback(lambda _: callback())


class _Stream:
    """A stream through gRPC's public interface, for a channel with interceptors."""

    def __init__(self, method: Any, timeout: float, headers: Headers) -> None:
        self._requests: queue.SimpleQueue[bytes | None] = queue.SimpleQueue()
        self._rpc = _start(method, iter(self._requests.get, None), timeout, headers)

    def send(self, request: InferRequest) -> None:
        self._requests.put(wire.encode_request(request))

    def receive(self) -> InferResponse:
        try:
            for data in self._rpc:
                return wire.decode_stream_response(data)
        except grpc.RpcError as error:
            translated = _translated(error)
            raise TritonError(CANCELED if self._rpc.cancelled() else translated.failure) from None
        raise TritonError(STREAM_ENDED)

    def cancel(self) -> None:
        self._rpc.cancel()

    def close(self) -> None:
        """Reads to the end, because Triton treats a stream that is dropped as canceled."""
        self._requests.put(None)
        try:
            for _ in self._rpc:
                pass
        except (grpc.RpcError, TritonError) as error:
            error.__traceback__ = None  # As in `_translated`.


def _translated(error: Any) -> TritonError:
    error.__traceback__ = None  # The error is the call itself, so its frames would keep tensors alive.
    return TritonError(classify(error.code().name, error.details() or ""))


def _open_channel(address: str, authority: str, settings: ModelSettings) -> Any:
    options: dict[str, int | str] = {
        "grpc.max_send_message_length": -1,
        "grpc.max_receive_message_length": -1,
        "grpc.default_authority": settings.triton_channel_args.get(
            "grpc.ssl_target_name_override", authority
        ),
        "grpc.enable_http_proxy": 0,
        "grpc.enable_retries": 0,
        "grpc.use_local_subchannel_pool": 1,  # Or a new channel would share the connection that it replaces.
        "grpc.absolute_max_metadata_size": 1 << 20,  # A model's traceback travels as metadata.
        "grpc.max_metadata_size": 1 << 20,
        # By default, gRPC waits up to two minutes between attempts to reconnect.
        "grpc.initial_reconnect_backoff_ms": 200,
        "grpc.max_reconnect_backoff_ms": 1000,
    }
    if settings.triton_keepalive:
        # Ping after that much silence, and wait as long for the answer. gRPC's own wait is a minute.
        for name in ("keepalive_time_ms", "keepalive_timeout_ms", "http2.ping_timeout_ms"):
            options[f"grpc.{name}"] = round(1000 * settings.triton_keepalive)
    arguments = list((options | settings.triton_channel_args).items())
    compression = _COMPRESSION.get(settings.triton_compression, grpc.Compression.NoCompression)
    files = (settings.triton_ca_file, settings.triton_key_file, settings.triton_cert_file)
    if not (settings.triton_tls or any(files)):
        return grpc.insecure_channel(address, arguments, compression)
    credentials = grpc.ssl_channel_credentials(*(file and file.read_bytes() for file in files))
    return grpc.secure_channel(address, credentials, arguments, compression)
