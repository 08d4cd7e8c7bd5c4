"""A link to Redis that is slow is not a link that is down."""

import socket
import threading
import time
from contextlib import suppress

import numpy as np
import pytest

from tests.deployment.relay import Relay
from tests.rows import assert_doubled
from tests.waiting import eventually
from tritonq import Client, StoreUnavailable
from tritonq.store import connection, payloads

TIMEOUT = 0.5


class SlowLink(Relay):
    """Relays at a fixed rate in each direction, and buffers little. It stalls after `most_bytes` in all."""

    def __init__(self, port, bytes_per_second, most_bytes=float("inf")):
        super().__init__(port)
        self._rate, self._most_bytes, self.passed = bytes_per_second, most_bytes, 0
        self._listener.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 1 << 16)
        self.redis_url = f"redis://{self.url}"

    def _pass_on(self, source, target, _):
        with suppress(OSError):
            while (data := source.recv(1 << 16)) and self.passed < self._most_bytes:
                self.passed += len(data)
                time.sleep(len(data) / self._rate)
                target.sendall(data)


@pytest.fixture
def behind(site, redis_server, monkeypatch):
    """Gives a slow link and a client behind it, whose timeout is a tenth of the real one."""
    monkeypatch.setattr(connection, "_SOCKET_TIMEOUT", TIMEOUT)

    def connect(*args):
        link = site.enter_context(SlowLink(redis_server.port, *args))
        return link, site.enter_context(Client(link.redis_url, namespace=site.namespace, redis_patience=0.1))

    return connect


def one_row(size):
    return np.arange(size // 4, dtype=np.float32)[None]


@pytest.mark.parametrize(
    ("size", "rate"), [(15_000_000, 10e6), (1_500_000, 1e6)], ids=["a long send", "a slow send buffer"]
)
def test_a_row_that_takes_longer_than_the_timeout_crosses_once_each_way(shared, site, behind, size, rate):
    site.namespace = shared.namespace
    link, client = behind(rate)
    x = one_row(size)
    assert_doubled(client.infer("double", x, timeout=60), x)
    assert 2 * size < link.passed < 2 * size + 200_000


def test_a_link_that_stalls_in_the_middle_of_a_row_times_out(behind):
    _, client = behind(100e6, 1_000_000)
    with pytest.raises(StoreUnavailable, match="cannot be reached"):
        client.submit("double", one_row(15_000_000))


@pytest.mark.parametrize("closes", [False, True], ids=["stalls", "closes"])
def test_half_of_a_large_value_is_never_taken_for_the_whole(site, behind, closes):
    link, client = behind(100e6, 1_000_000)
    site.raw().hset(site.key("input:half"), 0, bytes(15_000_000))
    if closes:
        threading.Thread(target=lambda: eventually(lambda: link.passed >= 1_000_000) and link.close()).start()
    with pytest.raises(StoreUnavailable, match="cannot be reached"):
        client._service.redis.fetch_large("HGET", site.key("input:half"), 0)


def test_a_read_of_large_values_gives_what_redis_py_gives(site):
    redis, raw, key = site.client()._service.redis, site.raw(), site.key("input:whole")
    raw.hset(key, mapping={"empty": b"", "lines": b"\r\n$-1\r\n" * 100_000})
    fields = ["lines", "missing", "empty"]
    assert redis.fetch_large("HMGET", key, *fields) == raw.hmget(key, fields)
    with pytest.raises(StoreUnavailable, match="WRONGTYPE"):
        redis.fetch_large("GET", key)
    assert redis.fetch_large("HGET", key, "missing") is None


def test_an_upload_outlasts_the_transfer_of_a_huge_row(behind, monkeypatch):
    monkeypatch.setattr(payloads, "UPLOAD_TTL_MS", 500)
    monkeypatch.setattr("tritonq.store.jobs.UPLOAD_TTL_MS", 500)
    _, client = behind(1e6)
    assert client.submit("double", one_row(1_000_000)).status().state == "queued"
