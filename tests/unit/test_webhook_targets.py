"""Targets are checked by address alone: nothing here connects or looks up a name."""

from ipaddress import IPv6Address

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.receiver import SECRET
from tritonq import InvalidSettings
from tritonq_workers.notifications.callback import Callbacks
from tritonq_workers.notifications.settings import OnDoneSettings, WebhookSettings
from tritonq_workers.notifications.targets import AllowList
from tritonq_workers.notifications.webhook import Webhooks

PUBLIC = ["93.184.215.14", "2606:2800:21f:cb07::1", "::ffff:93.184.215.14", "64:ff9b::5db8:d70e"]
INTERNAL = """
    127.0.0.1 127.9.9.9 0.0.0.0 10.1.2.3 172.16.0.1 192.168.1.1 169.254.7.7 100.64.0.1 192.0.0.100
    198.18.0.1 224.0.0.1 240.0.0.1 255.255.255.255 :: ::1 fe80::1 fe80::1%eth0 fd00::1 fec0::1 ff0e::1
    ::ffff:127.0.0.1 ::ffff:0.0.0.0 ::10.0.0.1 64:ff9b::10.0.0.1 64:ff9b:1::1 2002:a00:1::1 2001::1
""".split()  # noqa: SIM905


@pytest.mark.parametrize("address", INTERNAL)
def test_an_internal_address_is_refused(address):
    assert AllowList([]).permitted("hooks.test", [address]) == []


def test_of_a_mixed_answer_only_the_public_addresses_are_used():
    assert AllowList([]).permitted("hooks.test", [INTERNAL[0], *PUBLIC, *INTERNAL]) == PUBLIC


@given(st.ip_addresses(v=4))
def test_an_ipv6_spelling_is_treated_like_its_ipv4_address(address):
    spellings = [str(address), *(str(IPv6Address(f"{head}{address}")) for head in ("::ffff:", "64:ff9b::"))]
    assert AllowList(["10.0.0.0/9"]).permitted("hooks.test", spellings) in ([], spellings)


def test_the_allow_list_takes_networks_addresses_and_whole_names():
    allowed = AllowList(["10.1.0.0/16", "::1", "Backend.test."])
    assert allowed.permitted("hooks.test", INTERNAL) == ["10.1.2.3", "::1"]
    assert allowed.permitted("backend.test", ["192.168.1.1"]) == ["192.168.1.1"]
    assert allowed.permitted("not.backend.test", ["192.168.1.1"]) == []


@pytest.mark.parametrize("entry", ["http://backend", "backend:80", "*.test", "10.0.0.1/8", "10.0.0.256"])
def test_an_entry_that_could_never_match_is_refused(entry):
    with pytest.raises(InvalidSettings, match=r"TRITONQ_WEBHOOKS_ALLOW.*host name, an address or a network"):
        WebhookSettings.load(allow=entry)


@pytest.mark.parametrize("secret", ["whsec_c2hvcnQ=", "hunter2-hunter2-hunter2-hunter2-hunter2!", "é" * 40])
def test_a_weak_secret_is_refused_and_not_shown(secret):
    with pytest.raises(InvalidSettings, match="openssl rand") as caught:
        WebhookSettings.load(secret=f"{SECRET},{secret}")
    assert secret not in str(caught.value)


def test_the_tables_are_read_from_the_file(tmp_path, monkeypatch):
    (path := tmp_path / "tritonq.toml").write_text(
        f'[webhooks]\nsecret = ["{SECRET}"]\nca_file = "{path}"\n[on_done.celery]\ntask_default_queue = "q"'
    )
    monkeypatch.setenv("TRITONQ_CONFIG", str(path))
    assert OnDoneSettings.load().celery == {"task_default_queue": "q"}
    settings = WebhookSettings.load()
    assert SECRET not in repr(settings)
    with pytest.raises(InvalidSettings, match="no readable PEM certificate"):
        Webhooks(settings)


@pytest.mark.parametrize("url", ["hunter2", "pigeon://me:hunter2@loft", "redis://me:hunter2@loft:port/0"])
def test_an_unusable_broker_url_is_refused_at_start_and_not_shown(url):
    with pytest.raises(InvalidSettings, match="broker_url") as caught:
        Callbacks(OnDoneSettings.load(broker_url=url))
    assert "hunter2" not in str(caught.value)


def test_the_backoff_doubles_up_to_its_cap_and_heeds_the_receiver():
    settings = WebhookSettings.load(backoff_base=4, backoff_cap=100)
    for attempt, longest in [(1, 4), (2, 8), (5, 64), (6, 100), (10_000, 100)]:
        assert longest / 2 <= settings.retry_delay(attempt, 0) <= longest
    assert (settings.retry_delay(1, 30), settings.retry_delay(1, float("inf"))) == (30, 100)
