"""Connections to Triton that stay open and pass nothing, with default settings."""

import numpy as np
import pytest

from tests.deployment.relay import Relay
from tests.rows import assert_doubled, numbered
from tests.waiting import eventually
from tritonq_workers.settings import ModelSettings
from tritonq_workers.triton.failures import Cause, TritonError
from tritonq_workers.triton.grpc.transport import GrpcTransport
from tritonq_workers.triton.transport import InferRequest


def test_silent_connections_are_replaced_and_their_calls_go_on(site, triton, journal):
    relays = [site.enter_context(Relay(triton.port)) for _ in range(4)]
    # With no retries and no timeout to speak of, only a new connection gets these jobs done.
    worker = site.worker(triton_url=",".join(each.url for each in relays), request_timeout=3600, retries=0)
    client, x = site.client(), numbered(64 * 20)
    stream = client.submit("counter", np.int32([[20]]), parameters={"sleep": 0.05})
    batches = client.submit("double", x, parameters=journal.parameters(sleep=0.05))
    eventually(lambda: journal.calls() and stream.status().state == "running")
    for relay in relays:
        relay.fall_silent()

    assert_doubled(batches.result(30), x)
    assert [part["TOKEN"][0] for part in stream.result(30).responses[0]] == list(range(20))
    eventually(lambda: all(each.up for each in client.stats().replicas.values()))
    log = worker.log.read_text()
    assert log.count("reconnecting") == len(relays)
    assert "rows at fault" not in log


def test_calls_on_a_closed_connection_fail_as_in_an_outage(triton):
    transport = GrpcTransport(triton.url, triton.url, ModelSettings())
    request = InferRequest("double", "1", (), {}, inputs=[{"X": numbered(1)}])
    transport.close()
    stream = transport.open_stream((), 5)
    stream.send(request)
    for wait in (
        transport.infer(request, 5).result,
        transport.manage("ServerLive", {}, 5).result,
        stream.receive,
    ):
        with pytest.raises(TritonError) as raised:
            wait()
        assert raised.value.failure.cause is Cause.OUTAGE
    stream.close()
