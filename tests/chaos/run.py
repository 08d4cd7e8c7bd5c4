"""One chaos run: a steady flow of jobs, faults one after another, and then the audit."""

import itertools
import re
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass

import numpy as np

from tests.chaos.faults import Faults
from tests.chaos.orders import FIXED_WIDTH, MODELS, TENANTS, make_orders, one_row, pick_tenant
from tests.chaos.replicas import ReplicaFaults
from tests.chaos.store import StoreFaults
from tests.models import add_model, puppet
from tests.waiting import eventually
from tritonq import TritonqError

_BURST = 250


@dataclass
class Report:
    jobs: Counter
    rows: int
    faults: Counter
    rescues: int
    calls: int
    shared_memory_calls: int
    bursts: int
    extensions: int
    triton_crashes: int
    problems: list
    lasting_keys: list
    jobs_on_s3: int
    objects_left: list
    seconds: float


def run_chaos(site, *, seed, jobs, faults, lease_seconds):
    """At least `jobs` jobs, and as many more as keep the workers busy until the last fault is done."""
    started = time.monotonic()
    add_model(site.repository, "fixed", puppet(32, dims=[FIXED_WIDTH]))
    add_model(site.repository, "fast", puppet(8, dims=[FIXED_WIDTH]))
    add_model(site.repository, "slow", puppet(8))
    redis, triton = site.own_redis(persistent=True), site.own_triton(*MODELS)
    client, placed, faults_over = site.client(redis_patience=120), [], threading.Event()
    order_chance, fault_chance = np.random.default_rng(seed).spawn(2)

    store = StoreFaults(site, fault_chance)
    client_of_s3 = site.client(redis_patience=120, payload_url=store.url)

    def place(order):
        submit = (client_of_s3 if order.on_s3 else client).submit
        with harm.submitting:
            placed.append((order, submit(order.model, order.inputs, **order.options)))

    replicas = ReplicaFaults(site, place, fault_chance)
    models = {"fragile": replicas.settings, "fast": {"max_in_flight": 257}}
    settings = {"lease_seconds": lease_seconds, "models": models}
    settings |= {"payload_url": store.url, "tenants": TENANTS}
    workers = [
        site.worker("--pool=threads", **settings, share_requests=True),
        site.worker("--pool=prefork", "--concurrency=3", **settings),
    ]
    harm = Faults(site, redis, triton, workers, fault_chance, lease_seconds)
    by_name = harm.by_name | replicas.by_name | store.by_name
    plan = fault_chance.permutation(list(itertools.islice(itertools.cycle(by_name), faults))).tolist()

    def place_orders():
        while len(placed) < jobs or not faults_over.is_set():
            for order in make_orders(order_chance, 100):
                place(order)
                faults_over.wait(0.02)
            burst = [one_row(order_chance) for _ in range(_BURST)]
            with harm.submitting:
                handles = client.submit_many(
                    "double", [order.inputs for order in burst], tenant=pick_tenant(order_chance)
                )
                placed.extend(zip(burst, handles, strict=True))

    def supervise_triton():
        while not audited.wait(0.1):
            harm.revive_triton()

    audited = threading.Event()
    site.enter_context(ThreadPoolExecutor(1)).submit(supervise_triton)
    site.callback(audited.set)
    with ThreadPoolExecutor(1) as producer:
        placing = producer.submit(place_orders)
        try:
            for name in plan:
                by_name[name]()
                time.sleep(fault_chance.uniform(0.2, 1.5))
        finally:
            faults_over.set()
        placing.result()

    outcomes = client_of_s3.results(
        [job for _, job in placed], timeout=60 + len(placed) / 20, return_exceptions=True
    )
    problems = [
        f"{order.kind} job {job.id}: {outcome if isinstance(outcome, TritonqError) else 'wrong answer'}"
        for (order, job), outcome in zip(placed, outcomes, strict=True)
        if isinstance(outcome, TritonqError) or not order.is_answered_by(outcome)
    ]
    on_s3 = [job for order, job in placed if order.on_s3]
    client.delete_many(on_s3)
    objects_left = store.objects_left(timeout=70 + len(on_s3) / 50)
    with suppress(AssertionError):  # The last task of a job outlives it by a moment, or by a lease.
        eventually(lambda: not site.lasting_keys(), timeout=lease_seconds + 10, every=0.5)
    raw = site.raw()
    logs = "".join(log.read_text(errors="replace") for log in site.folder.glob("worker*.log"))

    def total(counter):
        keys = [site.key(f"totals:{model}") for model in (*MODELS, "fragile", "fixed", "fast", "slow")]
        return sum(int(raw.hget(key, counter) or 0) for key in keys)

    return Report(
        jobs=Counter(order.kind for order, _ in placed),
        rows=sum(order.rows for order, _ in placed),
        faults=Counter(plan),
        rescues=total("rescues"),
        calls=total("chunks"),
        shared_memory_calls=total("shared_memory_chunks"),
        bursts=sum(map(int, re.findall(r"'bursts': (\d+)", logs))),
        extensions=sum(map(int, re.findall(r"'extensions': (\d+)", logs))),
        triton_crashes=harm.triton_crashes,
        problems=problems,
        lasting_keys=site.lasting_keys(),
        jobs_on_s3=len(on_s3),
        objects_left=objects_left,
        seconds=time.monotonic() - started,
    )
