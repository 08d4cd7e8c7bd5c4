"""What `triton/grpc/internals.py` relies on in gRPC. Run these before raising grpcio's version cap.

In `deployment/`, `test_triton_tls.py` covers TLS and headers, and `test_model_settings.py` compression.
"""

import gc
import threading
import weakref

import grpc
import numpy as np
import pytest

from tests.models import REJECTS
from tests.rows import numbered
from tests.waiting import eventually
from tritonq_workers.settings import ModelSettings
from tritonq_workers.triton.failures import CANCELED, CONNECTION_CLOSED, STREAM_ENDED, Cause, TritonError
from tritonq_workers.triton.grpc import wire
from tritonq_workers.triton.grpc.internals import LowLevelCalls, LowLevelStream
from tritonq_workers.triton.grpc.transport import GrpcTransport
from tritonq_workers.triton.transport import InferRequest

INFER = "/inference.GRPCInferenceService/ModelInfer"


@pytest.fixture
def channel(triton):
    with grpc.insecure_channel(triton.url) as channel:
        yield channel


def request(x, **parameters):
    return wire.encode_request(InferRequest("double", "1", (), parameters, inputs=[{"X": x}]))


def start(channel, requests, timeout=60):
    return LowLevelCalls(channel.unary_unary(INFER), requests, timeout, (), list)


def failure_of(wait):
    try:  # What `pytest.raises` returns would hold the call in a cycle.
        wait()
    except TritonError as error:
        return error.failure
    pytest.fail("it succeeded")


def test_the_answers_are_those_of_ordinary_calls_in_the_order_of_the_requests(channel):
    requests = [request(numbered(rows)) for rows in range(1, 41)]
    assert start(channel, requests).result() == list(map(channel.unary_unary(INFER), requests))


def test_one_refused_request_fails_all_with_its_status_and_text(channel):
    good, bad = request(numbered(64)), request(numbered(64, at_0=REJECTS))
    with pytest.raises(grpc.RpcError) as ordinary:
        channel.unary_unary(INFER)(bad)
    failure = failure_of(start(channel, [good, bad, good]).result)
    assert (failure.status, failure.message) == (ordinary.value.code().name, ordinary.value.details())


def test_the_timeout_ends_a_call(channel):
    calls = start(channel, [request(numbered(1), sleep=60)], timeout=0.5)
    assert failure_of(calls.result).cause is Cause.TIMEOUT


def test_cancel_reaches_the_model(channel, journal):
    calls = start(channel, [request(numbered(1), **journal.parameters(sleep=60))])
    eventually(journal.calls)
    assert not calls.done()
    calls.cancel()
    assert failure_of(calls.result) == CANCELED
    eventually(lambda: '"canceled": true' in journal.path.read_text())


def test_cancel_after_the_end_keeps_the_answers(channel):
    calls = start(channel, [request(numbered(1))])
    answers = calls.result()
    calls.cancel()
    assert calls.result() == answers


def test_a_late_cancel_keeps_the_failure(channel):
    calls = start(channel, [request(numbered(64, at_0=REJECTS))])
    failure = failure_of(calls.result)
    calls.cancel()
    assert failure_of(calls.result) == failure != CANCELED


def test_closing_the_channel_fails_the_calls_in_flight_and_later_ones(channel, journal):
    in_flight = start(channel, [request(numbered(1), **journal.parameters(sleep=60))])
    eventually(journal.calls)
    channel.close()
    later = start(channel, [request(numbered(1))] * 2)
    assert failure_of(in_flight.result) == failure_of(later.result) == CONNECTION_CLOSED


def test_a_callback_that_raises_stops_neither_the_next_nor_the_channel(channel, caplog):
    calls, called = start(channel, [request(numbered(1), sleep=60)]), threading.Event()
    calls.on_done(lambda: 1 / 0)
    calls.on_done(called.set)
    calls.cancel()
    assert called.wait(30)
    assert "ZeroDivisionError" in caplog.text
    later = request(numbered(1))
    assert start(channel, [later]).result() == [channel.unary_unary(INFER)(later)]


@pytest.mark.parametrize(("sleep", "timeout"), [(0.2, 60), (60, 0.5)], ids=["answered", "timed out"])
def test_ended_calls_leave_no_thread_and_no_cycle(channel, site, sleep, timeout):
    gc.disable()
    site.callback(gc.enable)
    threads = set(threading.enumerate())
    calls = start(channel, [request(numbered(1), sleep=sleep)], timeout)
    calls.on_done(calls.done)  # As in a task, the callback leads back to the calls.
    assert calls.result() if sleep < timeout else failure_of(calls.result).cause is Cause.TIMEOUT
    calls = weakref.ref(calls)
    eventually(lambda: calls() is None and not set(threading.enumerate()) - threads)


class Recorder(list, grpc.UnaryUnaryClientInterceptor, grpc.StreamStreamClientInterceptor):
    def intercept_unary_unary(self, continuation, details, request):
        self.append(details.method)
        return continuation(details, request)

    intercept_stream_stream = intercept_unary_unary


def connect(site, monkeypatch, *interceptors):
    """Adds the interceptors to the transport's channel, as a tracing tool does."""
    plain = grpc.insecure_channel
    monkeypatch.setattr(
        grpc, "insecure_channel", lambda *args: grpc.intercept_channel(plain(*args), *interceptors)
    )
    transport = GrpcTransport(site.triton_url, site.triton_url, ModelSettings())
    site.callback(transport.close)
    return transport


@pytest.fixture(params=["low-level", "intercepted"])
def transport(request, site, monkeypatch):
    return connect(site, monkeypatch, *[Recorder()] * (request.param == "intercepted"))


def counting(transport, count, timeout=60, **parameters):
    stream = transport.open_stream((), timeout)
    stream.send(
        InferRequest("counter", "1", (), parameters, inputs=[{"COUNT": np.array([[count]], np.int32)}])
    )
    return stream


def next_token(stream):
    return stream.receive().outputs["TOKEN"].item()


def test_a_plain_channel_gets_the_low_level_calls_and_streams(site, monkeypatch):
    transport = connect(site, monkeypatch)
    call = transport.infer(InferRequest("double", "1", (), {}, inputs=[{"X": numbered(1)}]), 60)
    assert (type(call), type(transport.open_stream((), 60))) == (LowLevelCalls, LowLevelStream)


def test_calls_and_streams_go_through_interceptors(site, monkeypatch):
    transport, x = connect(site, monkeypatch, methods := Recorder()), numbered(128)
    burst = InferRequest("double", "1", (), {}, inputs=[{"X": x}], batches=2)
    np.testing.assert_array_equal(transport.infer(burst, 60).result().outputs["Y"], 2 * x)
    counting(transport, 1).close()
    assert methods == [INFER, INFER, INFER.replace("ModelInfer", "ModelStreamInfer")]


def test_a_stream_gives_its_responses_in_order_and_leaves_no_thread_and_no_cycle(transport, site):
    gc.disable()
    site.callback(gc.enable)
    threads, stream = set(threading.enumerate()), counting(transport, 200)
    assert [next_token(stream) for _ in range(200)] == list(range(200))
    stream.close()
    assert failure_of(stream.receive) == STREAM_ENDED
    stream = weakref.ref(stream)
    eventually(lambda: stream() is None and not set(threading.enumerate()) - threads)


def test_closing_a_stream_lets_the_model_finish(transport, journal):
    stream = counting(transport, 3, **journal.parameters(sleep=0.1))
    stream.close()
    assert failure_of(stream.receive) == STREAM_ENDED
    assert "canceled" not in journal.path.read_text()


def test_the_timeout_ends_a_stream(transport):
    assert failure_of(counting(transport, 1, timeout=0.5, sleep=2).receive).cause is Cause.TIMEOUT


def test_canceling_a_stream_wakes_its_reader_and_reaches_the_model(transport, journal):
    stream = counting(transport, 2, **journal.parameters(hold_while=str(journal.path)))
    assert next_token(stream) == 0
    threading.Timer(0.1, stream.cancel).start()
    assert failure_of(stream.receive) == CANCELED
    eventually(lambda: '"canceled": true' in journal.path.read_text())


def test_closing_the_channel_fails_the_open_streams_and_whatever_starts_later(transport, journal):
    stream = counting(transport, 2, **journal.parameters(hold_while=str(journal.path)))
    assert next_token(stream) == 0
    transport.close()
    assert failure_of(stream.receive) == failure_of(counting(transport, 1).receive) == CONNECTION_CLOSED
    counting(transport, 1).close()
    call = transport.infer(InferRequest("double", "1", (), {}, inputs=[{"X": numbered(1)}]), 60)
    assert (
        failure_of(call.result)
        == failure_of(transport.manage("ServerLive", {}, 60).result)
        == CONNECTION_CLOSED
    )
