"""One Triton server: its channel, and what it last said about its models."""

from __future__ import annotations

import logging
import ssl
import threading
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import grpc
from google.protobuf.json_format import MessageToDict
from tritonclient.grpc import service_pb2, service_pb2_grpc

from tritonq_workers.settings import ModelSettings
from tritonq_workers.triton.failures import Failure, classify

_log = logging.getLogger(__name__)
ASK_SECONDS = 3.0
"""The deadline of every call but inference and loading."""
_LOAD_SECONDS, _LOAD_AGAIN_SECONDS, _SURVEYED_SECONDS = 3600.0, 5.0, 1.5
_SHUN_SECONDS, _TOKEN_SECONDS = 5.0, 1.0
_SERVICE = "/inference.GRPCInferenceService/"
_CERTIFIED_NAME = "grpc.ssl_target_name_override"
_COMPRESSION = {
    "none": grpc.Compression.NoCompression,
    "gzip": grpc.Compression.Gzip,
    "deflate": grpc.Compression.Deflate,
}
Headers = tuple[tuple[str, str], ...]


def failure_of(error: Any) -> Failure:
    """What a `grpc.RpcError` means."""
    error.__traceback__ = None  # The error is the call itself, so its frames would keep a task's tensors.
    return classify(error.code().name, error.details() or "")


def as_json(message: Any) -> dict[str, Any]:
    described: dict[str, Any] = MessageToDict(message, preserving_proto_field_name=True)
    return described


class Replica:
    def __init__(self, address: str, authority: str, settings: ModelSettings) -> None:
        """`authority` is the `host:port` of the settings, which a certificate has to match."""
        self.address = address
        self.problem: str | None = "not asked yet"
        self.ready: dict[str, set[str]] = {}
        """The versions of each model that it serves now."""
        self.not_ready: dict[str, dict[str, str]] = {}
        """The versions that it knows and does not serve, with the reason."""
        self.lists_models = True
        """False where the repository index is closed to us, so that models are asked for by name."""
        self.in_flight = 0
        self._settings = settings
        self._tls_mistake = _tls_mistake(settings)
        self._channel = _open_channel(address, authority, settings)
        self.stub = service_pb2_grpc.GRPCInferenceServiceStub(self._channel)
        self.infer = self._channel.unary_unary(_SERVICE + "ModelInfer")
        # The same call, made on the caller's own thread and yet open to cancellation from another.
        self.infer_here = self._channel.unary_stream(_SERVICE + "ModelInfer")
        self.stream = self._channel.stream_stream(
            _SERVICE + "ModelStreamInfer",
            response_deserializer=service_pb2.ModelStreamInferResponse.FromString,
        )
        self._lock = threading.Lock()
        self._shunned: dict[str, float] = {}
        self._loads: dict[str, tuple[Any, float]] = {}
        self._headers: Headers = ()
        self._headers_read_at = -_TOKEN_SECONDS
        self._token_missing = False

    def headers(self) -> Headers:
        """With the bearer token that its file holds now. An unreadable file leaves the last one in use."""
        if time.monotonic() - self._headers_read_at >= _TOKEN_SECONDS:
            headers = {k.lower(): v.get_secret_value() for k, v in self._settings.triton_headers.items()}
            token = read_token(file) if (file := self._settings.triton_token_file) else None
            if token:
                headers["authorization"] = f"Bearer {token}"
            elif file and self._headers and not self._token_missing:
                _log.warning("%s holds no token, so the last one stays in use", file)
            self._token_missing = not token
            if token or not (file and self._headers):
                self._headers = tuple(headers.items())
            self._headers_read_at = time.monotonic()
        return self._headers

    def ask(self, method: str, timeout: float = ASK_SECONDS, /, **fields: Any) -> Any:
        """Calls one of Triton's unary methods by its name. Raises `grpc.RpcError`."""
        return self._start(method, timeout, fields).result()

    def begin_survey(self, models: set[str]) -> Callable[[], None]:
        """Asks what it serves. The function returned waits for the answer, so all can be asked at once."""
        asked = self._start("RepositoryIndex", ASK_SECONDS, {})

        def finish() -> None:
            try:
                self._read_index(asked.result().models)
            except grpc.RpcError as error:
                unreachable = error.code() is grpc.StatusCode.DEADLINE_EXCEEDED
                problem = "it does not answer" if unreachable else self._ask_by_name(models)
                self.problem = problem and (self._tls_mistake or problem)

        return finish

    def serves(self, model: str, version: str) -> bool:
        return self.problem is None and version in self.ready.get(model, ())

    def shun(self, model: str) -> None:
        """Prefers the other replicas for a while. Triton reports a model with a dead process as ready."""
        self._shunned[model] = time.monotonic() + _SHUN_SECONDS

    def is_shunned(self, model: str) -> bool:
        return time.monotonic() < self._shunned.get(model, 0)

    def count_call(self, change: int) -> None:
        with self._lock:
            self.in_flight += change

    def has_failed_since_loading(self, model: str, version: str) -> bool:
        """If it has not, the model's processes are all alive: any death would have failed a request."""
        try:
            statistics = self.ask("ModelStatistics", name=model, version=version).model_stats
        except grpc.RpcError:
            return True
        return any(each.inference_stats.fail.count for each in statistics)

    def load(self, model: str) -> str | None:
        """Starts loading, unless that is under way or has just ended. Returns why the last load failed."""
        with self._lock:
            last, started_at = self._loads.get(model, (None, -_LOAD_AGAIN_SECONDS))
            if last is not None and not last.done():
                return None
            failure = failure_of(last).message if last is not None and last.exception() else None
            rested = time.monotonic() - started_at >= (_LOAD_AGAIN_SECONDS if failure else _SURVEYED_SECONDS)
            # Someone else's load may carry a configuration, which ours would undo.
            if rested and "loading" not in self.not_ready.get(model, {}).values():
                load = self._start("RepositoryModelLoad", _LOAD_SECONDS, {"model_name": model})
                self._loads[model] = (load, time.monotonic())
        return failure

    def close(self) -> None:
        self._channel.close()

    def _start(self, method: str, timeout: float, fields: dict[str, Any]) -> Any:
        request = getattr(service_pb2, f"{method}Request")(**fields)
        return getattr(self.stub, method).future(request, timeout=timeout, metadata=self.headers())

    def _read_index(self, index: Any) -> None:
        ready: dict[str, set[str]] = {}
        not_ready: dict[str, dict[str, str]] = {}
        for model in index:
            if model.state == "READY":
                ready.setdefault(model.name, set()).add(model.version)
            else:
                reason = model.reason or model.state.lower() or "not loaded"
                not_ready.setdefault(model.name, {})[model.version] = reason
        self.ready, self.not_ready, self.problem, self.lists_models = ready, not_ready, None, True

    def _ask_by_name(self, models: set[str]) -> str | None:
        """Returns the problem, if the server itself does not answer either."""
        ready = {}
        try:
            if not self.ask("ServerLive").live:
                return "it is shutting down"
            for model in models:
                if self.ask("ModelReady", name=model).ready:
                    ready[model] = set(self.ask("ModelMetadata", name=model).versions)
        except grpc.RpcError as error:
            return failure_of(error).message
        self.ready, self.not_ready, self.lists_models = ready, {}, False
        return None


def read_token(file: Path) -> str | None:
    try:
        token = file.read_text("utf-8-sig").strip()
    except (OSError, UnicodeDecodeError):
        return None
    return token if token.isascii() and token.isprintable() else None


def _tls_mistake(settings: ModelSettings) -> str | None:
    """gRPC says no more of a bad file than that it has no handshaker."""
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    try:
        if settings.triton_ca_file:
            context.load_verify_locations(settings.triton_ca_file)
    except OSError:
        return f"triton_ca_file ({settings.triton_ca_file}) holds no PEM certificate"
    try:
        if settings.triton_cert_file:
            context.load_cert_chain(settings.triton_cert_file, settings.triton_key_file, password="")
    except OSError:
        return "triton_cert_file and triton_key_file are not a PEM certificate and its unencrypted key"
    return None


def _open_channel(address: str, authority: str, settings: ModelSettings) -> Any:
    options: dict[str, int | str] = {
        "grpc.max_send_message_length": -1,
        "grpc.max_receive_message_length": -1,
        "grpc.default_authority": settings.triton_channel_args.get(_CERTIFIED_NAME, authority),
        "grpc.enable_http_proxy": 0,
        "grpc.enable_retries": 0,
        "SingleThreadedUnaryStream": 1,
        "grpc.absolute_max_metadata_size": 1 << 20,  # A model's traceback travels as metadata.
        "grpc.max_metadata_size": 1 << 20,
        # Left alone, gRPC waits up to two minutes between tries to reconnect.
        "grpc.initial_reconnect_backoff_ms": 200,
        "grpc.max_reconnect_backoff_ms": 1000,
    }
    if settings.triton_keepalive:
        # A ping after that much silence, and as long for its answer. gRPC's own wait is a minute.
        for name in ("keepalive_time_ms", "keepalive_timeout_ms", "http2.ping_timeout_ms"):
            options[f"grpc.{name}"] = round(1000 * settings.triton_keepalive)
    arguments = list((options | settings.triton_channel_args).items())
    compression = _COMPRESSION[settings.triton_compression]
    files = (settings.triton_ca_file, settings.triton_key_file, settings.triton_cert_file)
    if not (settings.triton_tls or any(files)):
        return grpc.insecure_channel(address, arguments, compression)
    credentials = grpc.ssl_channel_credentials(*(file and file.read_bytes() for file in files))
    return grpc.secure_channel(address, credentials, arguments, compression)
