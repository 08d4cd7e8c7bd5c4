"""tritonq against its peers: a large job, many small ones, one row's round trip, and real text."""

import time

import numpy as np

from benchmarks import peers
from benchmarks.direct import Direct
from benchmarks.measuring import Figure, best_of, check, race, ratios, seconds
from benchmarks.rig import BATCH, rows
from tritonq_workers.devstack.demo.docstrings import docstring_summaries

LARGE_ROWS, SMALL_JOBS, ROUND_TRIPS, TEXTS = 65_536, 5_000, 500, 2_000
FEWEST_LARGE_ROUNDS = 15
SHARED_MEMORY = "direct with shared memory"


def large_job(rig, persistent=False):
    work = "One job of 65,536 x 384 FP32" + (", `configs/redis.conf`" if persistent else "")
    x = rows(LARGE_ROWS)
    queue, celery = rig.queue(persistent=persistent), peers.PlainCelery(rig, persistent)
    window, direct = best_of(peers.direct(rig.double, x, BATCH), 2 * x)
    slots, shared = best_of(peers.direct_with_shared_memory(rig, rig.double, x, BATCH), 2 * x)
    concurrency, tritony = best_of(peers.tritony(rig.double, x), 2 * x, tries=1)
    pool = celery.best_pool(lambda: seconds(lambda: celery.run([x[:16384]]), 2 * x[:16384]))
    contenders = {
        "tritonq": lambda: queue.client.submit("double", x).result()["Y"],
        "direct": direct,
        SHARED_MEMORY: shared,
        "tritony": tritony,
        "plain Celery": lambda: celery.run([x]),
    }
    contenders["tritonq"]()
    rounds = rig.rounds if persistent else max(FEWEST_LARGE_ROUNDS, rig.rounds)
    with celery.worker(pool):
        times = race(contenders, 2 * x, rounds, lambda: (queue.empty(), celery.forget()))
    targets = {} if persistent else {"direct": (0.8, 1.1), "tritony": (0.9, None), "plain Celery": (8, None)}
    notes = {"direct": window, SHARED_MEMORY: slots, "tritony": concurrency, "plain Celery": pool}
    return _speeds(work, times, LARGE_ROWS, "rows/s", notes) + _against(
        work, times, "tritonq", notes, targets
    )


def large_job_in_folder(rig):
    work, x = (
        "One job of 65,536 x 384 FP32, `configs/redis.conf`, payloads in a local folder",
        rows(LARGE_ROWS),
    )
    queue = rig.queue(persistent=True, payload_url=rig.payload_folder())
    window, direct = best_of(peers.direct(rig.double, x, BATCH), 2 * x)
    contenders = {"tritonq": lambda: queue.client.submit("double", x).result()["Y"], "direct": direct}
    contenders["tritonq"]()
    times, notes = (
        race(contenders, 2 * x, max(FEWEST_LARGE_ROUNDS, rig.rounds), queue.empty),
        {"direct": window},
    )
    speeds = _speeds(work, times, LARGE_ROWS, "rows/s", notes)
    return speeds + _against(work, times, "tritonq", notes, {"direct": (0.7, 1)})


def small_jobs(rig, persistent=False):
    work = "5,000 one-row jobs" + (", `configs/redis.conf`" if persistent else "")
    x = rows(SMALL_JOBS)
    jobs = [x[row : row + 1] for row in range(SMALL_JOBS)]
    queue, celery = rig.queue(persistent=persistent), peers.PlainCelery(rig, persistent)
    client = queue.client
    window, direct = best_of(peers.direct(rig.double, x, 1), 2 * x, tries=1)
    pool = celery.best_pool(lambda: seconds(lambda: celery.run(jobs[:500]), 2 * x[:500]))
    contenders = {
        "`submit`": lambda: [job.result()["Y"] for job in [client.submit("double", each) for each in jobs]],
        "`submit_many`": lambda: [
            result["Y"] for result in client.results(client.submit_many("double", jobs))
        ],
        "direct": direct,
        "plain Celery": lambda: celery.run(jobs),
    }
    with celery.worker(pool):
        times = race(contenders, 2 * x, rig.rounds, celery.forget)
    notes = {"direct": window, "plain Celery": pool}
    each = {} if persistent else {"plain Celery": (8, None), "direct": (None, 1)}
    many = {} if persistent else {"direct": (2, 5)}
    return [
        *_speeds(work, times, SMALL_JOBS, "jobs/s", notes),
        *_against(work, times, "`submit`", notes, each),
        *_against(work, times, "`submit_many`", ["direct"], many),
    ]


def round_trip(rig):
    work, x = "One row on an idle system", rows(1)
    queue, celery, direct = rig.queue(), peers.PlainCelery(rig), Direct(rig.double, "double")
    contenders = {
        "tritonq": lambda: queue.client.submit("double", x).result()["Y"],
        "plain Celery": lambda: celery.run([x]),
        "direct": lambda: direct.run(x, 1),
    }

    def milliseconds(run, count):
        taken = []
        for _ in range(count):
            time.sleep(0.003)  # The last job's tidying up is over, so the system is idle.
            started = time.perf_counter()
            answer = run()
            taken.append(1000 * (time.perf_counter() - started))
            check(answer, 2 * x)
        return np.percentile(taken, [50, 99])

    pool = celery.best_pool(lambda: milliseconds(contenders["plain Celery"], 200)[0])
    with celery.worker(pool):
        rounds = [
            {name: milliseconds(run, ROUND_TRIPS) for name, run in contenders.items()}
            for _ in range(rig.rounds)
        ]
    p50, p99 = ({name: [each[name][at] for each in rounds] for name in contenders} for at in (0, 1))
    notes = {"plain Celery": pool}
    return [
        *(Figure(work, f"{name}, p50", p50[name], "ms", note=notes.get(name, "")) for name in contenders),
        *(Figure(work, f"{name}, p99", p99[name], "ms") for name in contenders),
        Figure(
            work,
            "p50 / plain Celery's",
            ratios(p50["tritonq"], p50["plain Celery"]),
            "x",
            at_most=0.8,
            aim=0.5,
        ),
    ]


def images(rig, in_folder=False):
    work, count, batch = "1,024 images of 3 x 224 x 224 FP32, 8 ms a batch of 32", 1024, 32
    x = rows(count, 3 * 224 * 224).reshape(count, 3, 224, 224)
    expected, url = x.reshape(count, -1)[:, ::150][:, :1000], rig.triton("images")
    settings = {"payload_url": rig.payload_folder()} if in_folder else {}
    work += ", payloads in a local folder" if in_folder else ""
    queue, tuning = rig.queue(url, **settings), (url, x, batch, "images", (2, 4, 8))
    window, direct = best_of(peers.direct(*tuning), expected)
    slots, shared = best_of(peers.direct_with_shared_memory(rig, *tuning), expected)
    contenders = {
        "tritonq": lambda: queue.client.submit("images", x).result()["Y"],
        "direct": direct,
        SHARED_MEMORY: shared,
    }
    contenders["tritonq"]()
    times = race(contenders, expected, rig.rounds, queue.empty)
    notes = {"direct": window, SHARED_MEMORY: slots}
    speeds = _speeds(work, times, count, "images/s", notes)
    return speeds + _against(
        work, times, "tritonq", notes, {"direct": (0.8, 1.5) if in_folder else (0.5, 0.8)}
    )


def real_texts():
    return np.array([[entry.summary.encode()] for entry in docstring_summaries(TEXTS)], object)


def minilm(rig):
    work, url, texts = "all-MiniLM-L6-v2, 2,000 docstring summaries", rig.triton("minilm"), real_texts()
    client, direct = rig.queue(url).client, Direct(url, "minilm", ("TEXT", "EMBEDDING"))
    expected = direct.run(texts, 2, 32)
    some = {f"window {w}": (lambda w=w: direct.run(texts[:512], w, 32)) for w in (2, 4, 16)}
    note, _ = best_of(some, expected[:512], tries=1)
    window = int(note.split()[1])

    def presorted():
        order = np.argsort([len(text) for (text,) in texts], kind="stable")
        return direct.run(texts[order], window, 32)[np.argsort(order)]

    contenders = {
        "tritonq": lambda: client.submit("minilm", texts).result()["EMBEDDING"],
        "direct": lambda: direct.run(texts, window, 32),
        "direct, pre-sorted": presorted,
    }
    times = race(contenders, expected, min(3, rig.rounds), atol=1e-4)
    notes = {"direct": note, "direct, pre-sorted": note}
    speeds = _speeds(work, times, len(texts), "rows/s", notes)
    return speeds + _against(work, times, "tritonq", notes, {"direct": (1.5, 2.5)})


def _speeds(work, times, amount, unit, notes):
    return [
        Figure(work, name, [amount / each for each in taken], unit, note=notes.get(name, ""))
        for name, taken in times.items()
    ]


def _against(work, times, ours, others, targets):
    figures = []
    for other in others:
        at_least, aim = targets.get(other, (None, None))
        figures.append(
            Figure(work, f"{ours} / {other}", ratios(times[other], times[ours]), "x", at_least, aim=aim)
        )
    return figures
