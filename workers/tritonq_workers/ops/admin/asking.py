"""Puts one question to every replica at once, with the workers' own connection settings."""

import contextlib
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from tritonq.core.errors import InvalidInput
from tritonq.core.text import did_you_mean
from tritonq_workers.settings import WorkerSettings
from tritonq_workers.triton.failures import TritonError
from tritonq_workers.triton.inventory import LISTING_SECONDS
from tritonq_workers.triton.pool import ReplicaPools, addresses_of
from tritonq_workers.triton.replica import Replica

Row = dict[str, Any]
Question = Callable[[Replica], Iterable[Row]]


class Declined(Exception):
    """One replica cannot do what was asked."""


def ask_all(question: Question, *, model: str | None = None, only: str | None = None) -> list[Row]:
    """Returns every replica's rows, each with its `replica`. One that fails gives an `error` row."""
    replicas = _replicas(_without_keepalive(WorkerSettings.load()), model)
    if only:
        wanted = {only, *addresses_of(only)}
        if not wanted & set(replicas):
            raise InvalidInput(f"--replica {only!r} is none of the replicas: {', '.join(replicas)}")
        replicas = {address: replica for address, replica in replicas.items() if address in wanted}
    with ThreadPoolExecutor(len(replicas)) as threads:
        try:
            answers = list(threads.map(lambda replica: _ask(question, replica), replicas.values()))
        finally:
            for replica in filter(None, replicas.values()):
                replica.transport.close()  # After Ctrl-C, this ends the calls that the threads wait for.
    return [
        {"replica": address, **row} for address, rows in zip(replicas, answers, strict=True) for row in rows
    ]


def check_known(replica: Replica, model: str) -> None:
    """Triton's own answer to a typo is obscure, and for an unload it is success."""
    inventory = replica.inventory
    if inventory.ask_about(model, max_age=0).answered(LISTING_SECONDS) and model in inventory.ready:
        return
    has_index = inventory.ask_for_index(max_age=0).answered(LISTING_SECONDS) and inventory.lists_models
    known = sorted(inventory.indexed)
    if has_index and model not in known:
        raise Declined(f"it has no model {model!r}{did_you_mean(model, known)}: see `tritonq models`")


def loaded_models(replica: Replica) -> dict[str, set[str]] | None:
    """Returns the loaded versions of each model, or None if Triton does not tell us."""
    inventory = replica.inventory
    inventory.ask_for_loaded(max_age=0).wait(LISTING_SECONDS)
    if not inventory.lists_loaded:
        inventory.ask_for_index(max_age=0).wait(LISTING_SECONDS)
    return inventory.ready if inventory.has_listed else None


def _without_keepalive(settings: WorkerSettings) -> WorkerSettings:
    """Triton drops a client that pings through a long silence, such as a slow load."""
    off = {"triton_keepalive": None}
    models = {name: own.model_copy(update=off) for name, own in settings.models.items()}
    return settings.model_copy(update={**off, "models": models})


def _replicas(settings: WorkerSettings, model: str | None) -> dict[str, Replica | None]:
    """Returns the replicas of one model, or of all. None stands for a name that has no address."""
    pools = ReplicaPools(settings)
    models = [model] if model else ["", *settings.models]
    replicas: dict[str, Replica | None] = {}
    for pool, own in {pools.of(name): settings.of_model(name) for name in models}.items():
        pool.check()
        for replica in pool.replicas:
            known = replicas.get(replica.address)
            if known is None or known.problem:
                replicas[replica.address] = replica
        replicas |= {url: None for url in own.triton_url if not addresses_of(url)}
    return replicas


def _ask(question: Question, replica: Replica | None) -> list[Row]:
    if replica is None:
        return [{"error": "this name has no address: correct triton_url"}]
    if replica.problem:
        return [{"error": f"down ({replica.problem}): start Triton, or correct the triton_* settings"}]
    try:
        # Triton answers one question at a time, and may be listing slow storage for someone else.
        with contextlib.suppress(TritonError):
            replica.ask("ServerLive", LISTING_SECONDS)
        return list(question(replica))
    except (TritonError, Declined) as why:
        return [{"error": str(why)}]
