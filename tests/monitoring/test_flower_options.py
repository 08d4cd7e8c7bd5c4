"""What Flower starts with, and the bounds on its memory."""

import asyncio
import time

import pytest
from celery import Celery
from flower.app import Flower
from flower.options import options

from tritonq import InvalidSettings
from tritonq_workers.monitoring.flower.memory import EventGate, forget_workers
from tritonq_workers.monitoring.flower.options import apply_options


@pytest.fixture(autouse=True)
def untouched_options():
    """Flower's options are global, and parsing them sets up logging."""
    before = options.as_dict()
    options.logging = "none"
    yield
    for name, value in before.items():
        setattr(options, name, value)


@pytest.mark.parametrize(
    ("arguments", "variables", "address"),
    [
        ([], {}, "127.0.0.1"),
        (["--read-only"], {"FLOWER_UNAUTHENTICATED_API": "true"}, "127.0.0.1"),
        (["--basic-auth=ops:secret"], {}, ""),
        ([], {"FLOWER_BASIC_AUTH": "ops:secret"}, ""),
        (["--basic-auth=ops:secret", "--address=127.0.0.1"], {}, "127.0.0.1"),
        (["--address=0.0.0.0"], {}, "0.0.0.0"),
        ([], {"FLOWER_ADDRESS": "::"}, "::"),
    ],
)
def test_it_listens_on_loopback_unless_it_has_a_login_or_is_told(monkeypatch, arguments, variables, address):
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    apply_options(arguments)
    assert options.address == address


def test_its_configuration_file_wins_over_our_defaults(tmp_path):
    (tmp_path / "flower.py").write_text("max_tasks = 7")
    apply_options([f"--conf={tmp_path / 'flower.py'}"])
    assert (options.max_tasks, options.max_workers) == (7, 1000)


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["--basic-auht=ops:secret"], "did you mean 'basic-auth'"),
        (["--basic-auth", "ops:secret"], "--name=value"),
        (["--basic-auth=secret"], "USER:PASSWORD"),
        (["--basic-auth=ops:secret,"], "USER:PASSWORD"),
        (["--port=high"], "'high'"),
        (["--port=70000"], "below 65536"),
        (["--max-tasks=0"], "1 or more"),
        (["--conf=missing.py"], "missing.py"),
    ],
)
def test_a_wrong_option_is_refused_and_no_password_is_shown(arguments, words):
    with pytest.raises(InvalidSettings, match=words) as raised:
        apply_options(arguments)
    assert "secret" not in str(raised.value)


def test_a_flood_of_events_and_of_short_lived_workers_takes_bounded_memory():
    def heartbeat(name):
        now = time.time()
        return {
            "type": "worker-heartbeat",
            "hostname": name,
            "timestamp": now,
            "local_received": now,
            "clock": 1,
        }

    async def flood(gate, names):
        for name in names:
            gate.offer(heartbeat(name))
        await asyncio.sleep(0)

    async def check():
        flower = Flower(options, Celery(set_as_current=False, fixups=[]))
        gate, counts = EventGate(flower), flower.events.state.counter
        await flood(gate, ["busy"] * 12_000)
        assert counts["busy"]["worker-heartbeat"] == 10_000
        await flood(gate, [f"pod-{n}" for n in range(20)])
        forget_workers(flower)
        assert set(counts) == {f"pod-{n}" for n in range(15, 20)}

    apply_options(["--max-workers=5"])
    asyncio.run(check())
