"""Real servers for the tests. They start on first use, on free loopback ports."""

import os

import pytest
from hypothesis import settings

from tests.models import Journal, build_repository
from tests.site import Site
from tritonq_workers.devstack.redis import RedisServer
from tritonq_workers.devstack.triton import TritonServer

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")

# The tests must never find a deployment through the developer's own settings.
for name in [name for name in os.environ if name.startswith("TRITONQ_") and "_STACK_" not in name]:
    del os.environ[name]


def pytest_collection_modifyitems(items):
    """The files with a few long tests go first and the unit tests last, so that no core idles at the end."""
    longest = ("test_demo.py", "test_chaos.py", "test_same_as_direct.py")
    items.sort(key=lambda item: (item.path.name not in longest, item.path.parent.name == "unit"))


@pytest.fixture(scope="session")
def redis_server(tmp_path_factory):
    with RedisServer(tmp_path_factory.mktemp("redis")) as server:
        yield server


@pytest.fixture(scope="session")
def triton(tmp_path_factory):
    """Serves every model of `tests.models`. A test that breaks a Triton starts its own."""
    folder = tmp_path_factory.mktemp("triton")
    with TritonServer(build_repository(folder / "models"), folder) as server:
        yield server


@pytest.fixture(scope="session")
def shared(tmp_path_factory, redis_server, triton):
    """A site with one running worker, for the tests that break nothing."""
    with Site(tmp_path_factory.mktemp("shared"), redis_server.url, triton.url) as site:
        site.worker(backoff_base=0.01, share_requests=True)
        yield site


@pytest.fixture(scope="session")
def client(shared):
    return shared.client()


@pytest.fixture
def site(tmp_path, redis_server, triton):
    """A namespace of the test's own, with no worker yet."""
    with Site(tmp_path, redis_server.url, triton.url) as site:
        yield site


@pytest.fixture
def journal(tmp_path):
    return Journal(tmp_path / "journal")
