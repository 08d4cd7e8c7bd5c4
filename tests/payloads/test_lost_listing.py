"""Objects are removed even if Redis loses the entry that listed their job for the cleaner."""

import pytest

from tests.by_hand import answer, claim
from tests.lost_writes import losing_writes
from tests.payloads.stores import FolderStore
from tests.rows import numbered
from tests.waiting import eventually
from tritonq.store.leases import ResponsePlace
from tritonq.store.objects.store import ObjectStore


@pytest.fixture
def store(tmp_path_factory):
    return FolderStore(tmp_path_factory.mktemp("store"))


@pytest.fixture
def client(site, store, monkeypatch):
    """Redis restarts after each listing that this process makes, and comes back without it."""
    server, watch = site.own_redis(persistent=True), ObjectStore._watch

    def watch_in_vain(*args):
        with losing_writes(server):
            watch(*args)

    monkeypatch.setattr(ObjectStore, "_watch", watch_in_vain)
    return site.client(payload_url=store.url)


def assert_removed_with(job, site, store):
    assert store.paths()
    job.delete()
    site.worker(payload_url=store.url)
    eventually(lambda: not store.paths())


def test_an_input_is_removed(site, store, client):
    assert_removed_with(client.submit("double", numbered(128, width=1024)), site, store)


@pytest.mark.parametrize(
    "flags",
    [{"complete": True}, {}, {"response": ResponsePlace("call", 0, final=True)}],
    ids=["result", "piece", "response"],
)
def test_the_output_of_a_small_input_is_removed(site, store, client, flags):
    job = client.submit("double", numbered(1))
    lease, piece = claim(site, client), answer(job, numbered(1), **flags)
    ((piece.data,),) = client._service._objects.write_outputs({job.id: [piece.views]}).values()
    (lease.append if piece.response else lease.commit)([piece], 0)
    assert job.status().state == "succeeded"
    assert_removed_with(job, site, store)
