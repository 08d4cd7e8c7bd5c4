"""Work that mostly waits: for a slow model, behind one, or for a distant Triton."""

import time
from functools import partial

import numpy as np

from benchmarks.direct import Direct
from benchmarks.measuring import Figure, best_of, check, race, ratios
from benchmarks.rig import BATCH, rows, stand_in
from benchmarks.throughput import LARGE_ROWS
from tests.slow_link import slow_link


def self_batching(rig):
    work, x = "A model that takes one row a request, 0.5 s each, any number at once", rows(640, 4)
    url = rig.serve(engine=stand_in("parallel", 0.5, 1))
    client, direct = rig.queue(url).client, partial(Direct(url, "engine").run, x, 64, 1)
    contenders = {"tritonq": lambda: client.submit("engine", x).result()["Y"], "direct": direct}
    times = race(contenders, 2 * x, min(3, rig.rounds))
    speedups = ratios(times["direct"], times["tritonq"])
    return [
        Figure(work, "tritonq", [len(x) / each for each in times["tritonq"]], "rows/s"),
        Figure(work, "direct", [len(x) / each for each in times["direct"]], "rows/s", note="window 64"),
        Figure(work, "tritonq / direct at 64 in flight", speedups, "x", at_least=0.8, aim=0.95),
        Figure(work, "the same, first round on a new worker", speedups[:1], "x", at_least=0.8, aim=0.95),
    ]


def idle_model(rig):
    work, x = "A job for an idle model, while slow models have 14 requests waiting", rows(1, 4)
    slow = {f"slow{number}": stand_in("batch", 600, 1, instances=3) for number in range(2)}
    url = rig.serve(idle=stand_in("batch", 0, 1), **slow)
    client, direct = rig.queue(url).client, Direct(url, "idle")
    for seed in range(14):
        job = client.submit(f"slow{seed % 2}", x, parameters={"seed": seed}, deadline=40)
        while job.status().state == "queued":
            time.sleep(0.02)
    assert len(client.jobs(state="running")) == 14, "the slow models' requests have not all been sent"
    contenders = {
        "tritonq": lambda: client.infer("idle", x, timeout=30)["Y"],
        "direct": lambda: direct.run(x, 1),
    }
    times = race(contenders, 2 * x, rig.rounds)
    return [
        Figure(work, "tritonq", times["tritonq"], "s", at_most=1, aim=0.1),
        Figure(work, "direct", times["direct"], "s"),
    ]


def distant_triton(rig):
    work, x = "One job of 65,536 x 384 FP32, with Triton 100 ms away", rows(LARGE_ROWS)
    url = rig.enter_context(slow_link(rig.double, 0.1))
    # The relay is on this host, but a distant Triton could not use shared memory.
    queue, direct = rig.queue(url, triton_shared_memory="false"), Direct(url, "double")
    tunings = {f"window {window}": partial(direct.run, x, window, BATCH) for window in (128, 256, 512)}
    # The larger windows are close, and with few tries a slow moment would pick the worse one.
    window, best = best_of(tunings, 2 * x, tries=8)
    contenders = {"tritonq": lambda: queue.client.submit("double", x).result()["Y"], "direct": best}
    times = race(contenders, 2 * x, max(100, rig.rounds), queue.empty)
    speedups = ratios(times["direct"], times["tritonq"])
    return [
        Figure(work, "tritonq", [len(x) / each for each in times["tritonq"]], "rows/s"),
        Figure(work, "direct", [len(x) / each for each in times["direct"]], "rows/s", note=window),
        Figure(work, "tritonq / direct", speedups, "x", at_least=0.8),
        Figure(work, "the same, first round on a new worker", speedups[:1], "x"),
    ]


def retried_jobs(rig):
    work, x = "Requests to Triton for 640 one-row jobs", rows(640, 4)
    url = rig.serve(batcher=stand_in("batch", 0.02, BATCH, "dynamic_batching {}"))
    queue, direct = rig.queue(url), Direct(url, "batcher")
    inputs = list(x[:, None])

    def requests(retry):
        """The jobs wait while the worker is frozen, so both kinds have the same chance to share."""
        before = direct.requests_answered()
        with queue.frozen():
            jobs = queue.client.submit_many("batcher", inputs)
            for job in jobs if retry else ():
                job.cancel()
            for job in jobs if retry else ():
                job.retry()
        check([result["Y"] for result in queue.client.results(jobs)], 2 * x)
        return direct.requests_answered() - before

    requests(retry=False)  # A model's first requests are not shared.
    fresh, retried = np.transpose(
        [(requests(False), requests(True)) for _ in range(min(3, rig.rounds))]
    ).tolist()
    return [
        Figure(work, "fresh", fresh, ""),
        Figure(work, "after `cancel` and `retry`", retried, "", at_most=max(fresh)),
    ]
