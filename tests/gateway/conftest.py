import httpx
import pytest

from tests.gateway.wire import KEYS, bearer


@pytest.fixture(scope="session")
def gateway(shared):
    return shared.gateway(gateway_keys=",".join(f"{name}:{token}" for name, token in KEYS.items()))


@pytest.fixture(scope="session")
def http(gateway):
    with httpx.Client(base_url=gateway.url, headers=bearer("web"), timeout=60, trust_env=False) as client:
        yield client


@pytest.fixture
def hold(tmp_path):
    """A file for a model's `hold_while` or `fail_while`, until the test removes it."""
    (path := tmp_path / "hold").touch()
    yield path
    path.unlink(missing_ok=True)
