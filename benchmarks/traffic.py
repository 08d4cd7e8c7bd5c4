"""Jobs that arrive at random, each unlike the others, beside the same calls made directly."""

import asyncio
import threading
import time
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from queue import SimpleQueue

import numpy as np
import tritonclient.grpc as triton
from tritonclient.grpc import aio

from benchmarks.measuring import Figure, check, ratios
from benchmarks.rig import rows, stand_in
from tritonq import AsyncClient

BATCH, BATCH_SECONDS, SHARE_OF_CAPACITY, TRAFFIC_SECONDS = 48, 0.15, 0.55, 7
CALLERS, READ_TOGETHER_SECONDS = 2, 0.02
GENERATIONS_A_SECOND, GENERATION_SECONDS, TOKENS = 30, 4, 20


def _arrivals(start, rate, count):
    """Calls `start(number)` at seeded random times. Returns calls/s and each call's latency.

    `start` returns a future of the time at which the answer was in hand. Latency counts from when the call
    was due, so a caller that falls behind cannot hide it.
    """

    def send(numbers):
        for number in numbers:
            time.sleep(max(0, due[number] - time.perf_counter()))
            calls[number] = start(number)

    due = time.perf_counter() + np.sort(np.random.default_rng(count).uniform(0, count / rate, count))
    calls = [None] * count
    with ThreadPoolExecutor(CALLERS) as callers:
        list(callers.map(send, [iter(range(count))] * CALLERS))
    answered = [call.result() for call in calls]
    return count / (time.perf_counter() - due[0]), answered - due


def _take_turns(contenders, rate, count, rounds):
    """Returns each contender's calls/s and p50 in ms, for each round."""
    speeds, p50s = ({name: [] for name in contenders} for _ in range(2))
    for _ in range(rounds):
        for name, start in contenders.items():
            speed, latencies = _arrivals(start, rate, count)
            speeds[name].append(speed)
            p50s[name].append(1000 * np.median(latencies))
    return speeds, p50s


def _inputs(x):
    return [triton.InferInput("X", x.shape, "FP32").set_data_from_numpy(x)]


def one_row_jobs(rig, instances, own_parameters):
    """Direct's answers are taken as they come. tritonq's are read in order, those of 20 ms at a time."""
    kind = "their own `parameters`" if own_parameters else "4 shapes"
    rate = SHARE_OF_CAPACITY * instances * BATCH / BATCH_SECONDS
    work = f"One-row jobs with {kind}, {rate:.0f} a second, {instances} instance{'s' * (instances > 1)}"
    url = rig.serve(batcher=stand_in("batch", BATCH_SECONDS, BATCH, "dynamic_batching {}", instances))
    client, direct = rig.queue(url).client, triton.InferenceServerClient(url)
    unread, count = SimpleQueue(), round(rate * TRAFFIC_SECONDS)
    widths = (16,) if own_parameters else (8, 16, 24, 32)
    xs = [rows(1, widths[number % len(widths)]) + number for number in range(count)]
    parameters = [{"seed": number} if own_parameters else {} for number in range(count)]

    def settle(answered, number, output):
        try:
            assert np.array_equal(output(), 2 * xs[number])
            answered.set_result(time.perf_counter())
        except Exception as error:
            answered.set_exception(error)

    def through_queue(number):
        job, answered = client.submit("batcher", xs[number], parameters=parameters[number]), Future()
        unread.put((time.perf_counter(), number, job, answered))
        return answered

    def read_results():
        while first := unread.get():
            group = [first]
            while group[-1][0] < first[0] + READ_TOGETHER_SECONDS and not unread.empty():
                group.append(unread.get())
            results = client.results([job for _, _, job, _ in group], return_exceptions=True)
            for (_, number, _, answered), result in zip(group, results, strict=True):
                settle(answered, number, lambda result=result: result["Y"])

    def directly(number):
        def take(result, error):
            settle(answered, number, lambda: error or result.as_numpy("Y"))

        answered = Future()
        direct.async_infer("batcher", _inputs(xs[number]), take, parameters=parameters[number])
        return answered

    threading.Thread(target=read_results, daemon=True).start()
    rig.callback(unread.put, None)
    speeds, p50s = _take_turns(
        {"tritonq": through_queue, "direct": directly}, rate, count, min(3, rig.rounds)
    )
    slowdowns = ratios(p50s["tritonq"], p50s["direct"])
    return [
        *(Figure(work, f"{name}, p50", p50s[name], "ms") for name in p50s),
        Figure(work, "throughput / direct", ratios(speeds["tritonq"], speeds["direct"]), "x", at_least=0.9),
        Figure(work, "p50 / direct's", slowdowns, "x", at_most=1.5, aim=1.1),
    ]


def generations(rig):
    work = f"Generations of {GENERATION_SECONDS} s and {TOKENS} tokens, {GENERATIONS_A_SECOND} a second"
    model = stand_in("generate", GENERATION_SECONDS, 1, "model_transaction_policy { decoupled: true }")
    url, prompt = rig.serve(writer=model), rows(1, 4)
    queue = rig.queue(url)

    async def call(stream, seed):
        tokens = [(time.perf_counter(), y) async for y in stream({"seed": seed, "tokens": TOKENS})]
        assert [y.ravel()[:2].tolist() for _, y in tokens] == [[seed, number] for number in range(TOKENS)]
        return tokens[0][0]

    async def measure():
        loop = asyncio.get_running_loop()
        async with AsyncClient(queue.redis_url) as ours, aio.InferenceServerClient(url) as direct:

            async def through_queue(parameters):
                async for part in (await ours.submit("writer", prompt, parameters=parameters)).stream():
                    yield part.outputs["Y"]

            async def directly(parameters):
                async def requests():
                    yield {"model_name": "writer", "inputs": _inputs(prompt), "parameters": parameters}

                async for result, _ in direct.stream_infer(requests()):
                    yield result.as_numpy("Y")

            def start(stream, seed):
                return asyncio.run_coroutine_threadsafe(call(stream, seed), loop)

            contenders = {"tritonq": partial(start, through_queue), "direct": partial(start, directly)}
            return await asyncio.to_thread(
                _take_turns, contenders, GENERATIONS_A_SECOND, 300, min(3, rig.rounds)
            )

    speeds, p50s = asyncio.run(measure())
    later = np.subtract(p50s["tritonq"], p50s["direct"]).tolist()
    return [
        *(Figure(work, f"{name}, first token, p50", p50s[name], "ms") for name in p50s),
        Figure(work, "first token later than direct, p50", later, "ms", at_most=50),
        Figure(work, "throughput / direct", ratios(speeds["tritonq"], speeds["direct"]), "x"),
        Figure(work, "at once, of 1,000 with 4 tokens", [_at_once(queue.client, prompt)], "", 256, aim=1000),
    ]


def _at_once(client, prompt):
    jobs = [client.submit("writer", prompt, parameters={"seed": seed, "tokens": 4}) for seed in range(1000)]
    tokens = np.array([[each["Y"] for each in result.responses[0]] for result in client.results(jobs)])
    check(tokens[:, :, 0], np.repeat(np.arange(1000), 4).reshape(1000, 4))
    return int(tokens[:, :, 2].max())
