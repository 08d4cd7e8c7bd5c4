"""Faults of a model that has two replicas of its own, each behind a relay."""

import time

from tests.chaos.orders import FIXED_WIDTH, with_a_hanging_row
from tests.deployment.relay import Relay
from tests.models import add_model, puppet
from tritonq_workers.devstack.triton import TritonServer

_REQUEST_TIMEOUT = 3


class ReplicaFaults:
    def __init__(self, site, place_order, chance):
        self._place_order, self._chance = place_order, chance
        repository = site.folder / "replicated"
        add_model(repository, "fragile", ("fragile.py", puppet(8, dims=[FIXED_WIDTH])[1]))
        self._folder = repository / "fragile"
        self._tritons = site.start(*(TritonServer(repository, site.folder) for _ in range(2)))
        self._relays = [site.enter_context(Relay(int(each.url.split(":")[1]))) for each in self._tritons]
        self.settings = {
            "triton_url": [each.url for each in self._relays],
            "request_timeout": _REQUEST_TIMEOUT,
        }
        self.by_name = {
            "connection to Triton silenced": self.silence_connection,
            "replica broken": self.break_replica,
            "row hangs the model": self.hang_model,
        }

    def silence_connection(self):
        self._relays[self._chance.integers(2)].fall_silent()

    def break_replica(self):
        flag = self._folder / f"broken-{self._tritons[self._chance.integers(2)].pid}"
        flag.write_text("the accelerator is gone")
        time.sleep(3)
        flag.unlink()

    def hang_model(self):
        self._place_order(with_a_hanging_row(self._chance, seconds=2 * _REQUEST_TIMEOUT))
