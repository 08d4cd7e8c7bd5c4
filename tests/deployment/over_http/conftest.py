"""In this folder, `shared`, `client` and `site` reach Triton over HTTP."""

import pytest

from tests.deployment.over_http.site import HttpSite


@pytest.fixture(scope="session")
def shared(tmp_path_factory, redis_server, triton):
    with HttpSite(tmp_path_factory.mktemp("shared_http"), redis_server.url, triton.http_url) as site:
        site.worker(backoff_base=0.01, share_requests=True)
        yield site


@pytest.fixture(scope="session")
def client(shared):
    return shared.client()


@pytest.fixture
def site(tmp_path, redis_server, triton):
    with HttpSite(tmp_path, redis_server.url, triton.http_url) as site:
        yield site
