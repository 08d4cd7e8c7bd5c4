"""Keeps this process's region of shared memory registered with each replica that can open it.

No call waits for this loop: one that finds no registered region carries its tensors itself.
"""

import contextlib
import logging
import math
import threading
import time
from dataclasses import dataclass

from tritonq_workers.triton.failures import TritonError
from tritonq_workers.triton.pool import ReplicaPools
from tritonq_workers.triton.region import Region, remove_leftovers
from tritonq_workers.triton.registration import is_wanted, register, unregister_removed
from tritonq_workers.triton.replica import Replica
from tritonq_workers.triton.transport import SharesMemory

SHARED_MEMORY_SECONDS = 1.0
_CLEAN_SECONDS, _ASK_AGAIN_SECONDS = 5.0, 60.0
_log = logging.getLogger(__name__)


@dataclass
class _Offer:
    """How a replica has taken the region since it last came up."""

    is_expected: bool
    logged: str = ""
    refused_at: float = -math.inf

    @property
    def is_refused(self) -> bool:
        return time.monotonic() - self.refused_at < _ASK_AGAIN_SECONDS


class SharedMemory:
    def __init__(self, pools: ReplicaPools) -> None:
        self._pools = [pool for pool in pools.all if is_wanted(pool.settings)]
        self._region: Region | None = None
        self._offers: dict[Replica, _Offer] = {}
        self._cleaned_at = -math.inf
        self._lock = threading.Lock()

    def step(self) -> None:
        with self._lock:
            self._offers = {
                replica: self._offers.get(replica) or _Offer(pool.settings.triton_shared_memory is True)
                for pool in self._pools
                for replica in pool.up
            }
            if self._region and (self._region.is_spent or self._is_refused_by_all()):
                self._drop_region()
            due = [r for r, offer in self._offers.items() if not (offer.is_refused or self._is_registered(r))]
            if due or (self._pools and time.monotonic() - self._cleaned_at > _CLEAN_SECONDS):
                self._clean()
            for replica in due:
                with contextlib.suppress(TritonError):
                    self._offer(replica, self._offers[replica])

    def close(self) -> None:
        with self._lock:
            if self._region:
                self._drop_region()
                self._clean()
            self._pools = []

    def _is_refused_by_all(self) -> bool:
        return all(offer.is_refused for offer in self._offers.values())

    def _is_registered(self, replica: Replica) -> bool:
        """A replica that has just come up may have restarted, so it is asked anew."""
        transport, is_on = replica.transport, self._offers[replica].logged == "on"
        return is_on and isinstance(transport, SharesMemory) and transport.region is not None

    def _offer(self, replica: Replica, offer: _Offer) -> None:
        try:
            self._region = self._region or Region()
            problem = register(replica, self._region)
        except OSError as error:
            problem = str(error)
        if problem:
            offer.refused_at = time.monotonic()
        elif isinstance(replica.transport, SharesMemory):
            replica.transport.region = self._region
        if (state := "off" if problem else "on") != offer.logged:
            offer.logged, why = state, f": {problem}" if problem else ""
            level = logging.WARNING if problem and offer.is_expected else logging.INFO
            _log.log(level, "shared memory with Triton at %s is %s%s", replica.address, state, why)

    def _drop_region(self) -> None:
        for pool in self._pools:
            for replica in pool.replicas:
                if isinstance(replica.transport, SharesMemory):
                    replica.transport.region = None
        if self._region:
            self._region.close()
        self._region = None

    def _clean(self) -> None:
        self._cleaned_at = time.monotonic()
        with contextlib.suppress(OSError):
            remove_leftovers()
            for replica, offer in self._offers.items():
                if not offer.is_refused and isinstance(replica.transport, SharesMemory):
                    unregister_removed(replica)
