"""How soon work goes on after a fault, with default settings."""

import signal
import time

import psutil

from benchmarks.measuring import Figure, check
from benchmarks.rig import BATCH, rows
from tritonq_workers.devstack.services import Worker
from tritonq_workers.devstack.triton import TritonServer

_OUTAGE_SECONDS = 130  # Longer than gRPC's own longest wait between tries.


def _seconds_until(condition):
    started = time.perf_counter()
    while not condition():
        time.sleep(0.005)
    return time.perf_counter() - started


def recovery(rig):
    work, x = "Recovery", rows(100 * BATCH, 4)
    triton = rig.enter_context(TritonServer(rig.folder / "sleepy", rig.folder))
    queue = rig.queue(triton.url)
    client, spare = queue.client, rig.enter_context(Worker(queue.env, rig.folder))

    def running(rows):
        job = client.submit("sleepy", rows)
        _seconds_until(lambda: job.status().rows_done)
        return job

    def leases():
        return set(queue.redis.zrange("tritonq:leases", 0, -1))

    def kill_children():
        for child in psutil.Process(queue.worker.pid).children():
            child.kill()

    def rescued_after(harm):
        """Only the harmed worker has the job's tasks, and they count as resumed when none is left."""
        spare.signal(signal.SIGSTOP)
        time.sleep(1.5)  # Its last request for a message has timed out.
        job = running(x)
        harm()
        spare.signal(signal.SIGCONT)
        held = leases()
        taken = _seconds_until(lambda: not any(queue.redis.exists(b"tritonq:task:" + task) for task in held))
        check(job.result()["Y"], 2 * x)
        queue.worker.kill()
        queue.worker.start()
        return taken

    killed = rescued_after(queue.worker.kill)
    frozen = rescued_after(lambda: queue.worker.signal(signal.SIGSTOP))

    threads = queue.worker
    threads.stop()
    queue.worker = rig.enter_context(
        Worker(queue.env, rig.folder, args=["--pool=prefork", "--concurrency=2"])
    )
    child_killed = rescued_after(kill_children)
    queue.worker.stop()
    queue.worker = threads.start()

    cancels = []
    for _ in range(rig.rounds):
        job = running(rows(3000 * BATCH, 4))
        cancels.append(_seconds_until(lambda job=job: job.cancel() and not leases()))

    job = running(x)
    triton.kill()
    time.sleep(_OUTAGE_SECONDS)
    done = job.status().rows_done
    triton.start()
    resumed = _seconds_until(lambda: job.status().rows_done > done)
    check(job.result()["Y"], 2 * x)
    return [
        Figure(work, "a killed worker's tasks are done elsewhere after", [killed], "s", at_most=3),
        Figure(
            work, "a killed prefork child's tasks are done elsewhere after", [child_killed], "s", at_most=3
        ),
        Figure(work, "a frozen worker's tasks are done elsewhere after", [frozen], "s", at_most=15),
        Figure(work, "a canceled job's calls have ended after", cancels, "s", at_most=1),
        Figure(
            work,
            f"work resumes, once Triton is back from {_OUTAGE_SECONDS} s away, after",
            [resumed],
            "s",
            at_most=5,
        ),
    ]
