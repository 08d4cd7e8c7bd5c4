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
from tritonq_workers.triton.failures import CANCELED, CONNECTION_CLOSED, Cause, TritonError
from tritonq_workers.triton.grpc import wire
from tritonq_workers.triton.grpc.internals import LowLevelCalls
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


def failure_of(calls):
    try:  # What `pytest.raises` returns would hold the calls in a cycle.
        calls.result()
    except TritonError as error:
        return error.failure
    pytest.fail("the calls succeeded")


def test_the_answers_are_those_of_ordinary_calls_in_the_order_of_the_requests(channel):
    requests = [request(numbered(rows)) for rows in range(1, 41)]
    assert start(channel, requests).result() == list(map(channel.unary_unary(INFER), requests))


def test_one_refused_request_fails_all_with_its_status_and_text(channel):
    good, bad = request(numbered(64)), request(numbered(64, at_0=REJECTS))
    with pytest.raises(grpc.RpcError) as ordinary:
        channel.unary_unary(INFER)(bad)
    failure = failure_of(start(channel, [good, bad, good]))
    assert (failure.status, failure.message) == (ordinary.value.code().name, ordinary.value.details())


def test_the_timeout_ends_a_call(channel):
    calls = start(channel, [request(numbered(1), sleep=60)], timeout=0.5)
    assert failure_of(calls).cause is Cause.TIMEOUT


def test_cancel_reaches_the_model(channel, journal):
    calls = start(channel, [request(numbered(1), **journal.parameters(sleep=60))])
    eventually(journal.calls)
    assert not calls.done()
    calls.cancel()
    assert failure_of(calls) == CANCELED
    eventually(lambda: '"canceled": true' in journal.path.read_text())


def test_cancel_after_the_end_keeps_the_answers(channel):
    calls = start(channel, [request(numbered(1))])
    answers = calls.result()
    calls.cancel()
    assert calls.result() == answers


def test_a_late_cancel_keeps_the_failure(channel):
    calls = start(channel, [request(numbered(64, at_0=REJECTS))])
    failure = failure_of(calls)
    calls.cancel()
    assert failure_of(calls) == failure != CANCELED


def test_calls_go_through_an_interceptor_that_a_tracing_tool_has_added(triton, site, monkeypatch):
    methods = []

    class Recorder(grpc.UnaryUnaryClientInterceptor):
        def intercept_unary_unary(self, continuation, details, message):
            methods.append(details.method)
            return continuation(details, message)

    plain = grpc.insecure_channel
    monkeypatch.setattr(
        grpc, "insecure_channel", lambda *args: grpc.intercept_channel(plain(*args), Recorder())
    )
    transport = GrpcTransport(triton.url, triton.url, ModelSettings())
    site.callback(transport.close)
    x = numbered(128)
    burst = InferRequest("double", "1", (), {}, inputs=[{"X": x}], batches=2)
    np.testing.assert_array_equal(transport.infer(burst, 60).result().outputs["Y"], 2 * x)
    assert methods == [INFER] * 2


def test_closing_the_channel_fails_the_calls_in_flight_and_later_ones(channel, journal):
    in_flight = start(channel, [request(numbered(1), **journal.parameters(sleep=60))])
    eventually(journal.calls)
    channel.close()
    later = start(channel, [request(numbered(1))] * 2)
    assert failure_of(in_flight) == failure_of(later) == CONNECTION_CLOSED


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
    assert calls.result() if sleep < timeout else failure_of(calls).cause is Cause.TIMEOUT
    calls = weakref.ref(calls)
    eventually(lambda: calls() is None and not set(threading.enumerate()) - threads)
