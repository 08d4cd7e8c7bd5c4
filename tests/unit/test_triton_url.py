"""The forms of `triton_url`."""

import pytest

from tritonq import InvalidSettings
from tritonq_workers.settings import WorkerSettings
from tritonq_workers.triton_url import TritonUrl


@pytest.mark.parametrize(
    ("text", "port", "authority", "replica"),
    [
        ("triton:8001", 8001, "triton:8001", "10.0.0.1:8001"),
        ("triton:443", 443, "triton:443", "10.0.0.1:443"),
        ("http://triton", 80, "triton", "http://triton#10.0.0.1"),
        ("HTTPS://Triton:443/", 443, "triton", "https://triton#10.0.0.1"),
        ("https://triton:80/A%20b/c/", 80, "triton:80", "https://triton:80/A%20b/c#10.0.0.1"),
        ("http://10.0.0.1:8000", 8000, "10.0.0.1:8000", "http://10.0.0.1:8000"),
        ("https://[fd00::1]/a", 443, "[fd00::1]", "https://[fd00::1]/a#10.0.0.1"),
    ],
)
def test_a_url_gives_the_port_the_host_header_and_the_replicas_address(text, port, authority, replica):
    url = TritonUrl.parse(text)
    assert (url.port, url.authority, url.replica_address("10.0.0.1")) == (port, authority, replica)


@pytest.mark.parametrize(
    ("settings", "says"),
    [
        ({"triton_url": "triton"}, "host:port for gRPC"),
        ({"triton_url": "triton:8000/hunter2"}, "host:port for gRPC"),
        ({"triton_url": "http://"}, "host:port for gRPC"),
        ({"triton_url": "http://triton:0"}, "host:port for gRPC"),
        ({"triton_url": "http://me:hunter2/triton"}, "host:port for gRPC"),
        ({"triton_url": "https://me:hunter2@triton"}, "put secrets in triton_headers"),
        ({"triton_url": "https://triton/?key=hunter2"}, "put secrets in triton_headers"),
        ({"triton_url": "https://triton/a b"}, "percent-encode"),
        ({"triton_url": "a:8001,http://b"}, "all gRPC .* or all HTTP"),
        ({"triton_url": "http://a", "triton_tls": True}, "triton_tls asks for TLS.*write https://"),
        ({"triton_url": "http://a", "models": {"m": {"triton_tls": True}}}, "models.m.triton_tls asks"),
    ],
)
def test_a_mistake_is_named_and_no_secret_is_quoted(settings, says):
    with pytest.raises(InvalidSettings, match=says) as raised:
        WorkerSettings.load(**settings)
    assert "hunter2" not in str(raised.value)


def test_a_model_may_use_plain_http_beside_tls():
    settings = WorkerSettings.load(triton_tls=True, models={"m": {"triton_url": "http://a"}})
    assert settings.of_model("m").triton_url == ("http://a",)
