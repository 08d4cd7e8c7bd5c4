"""Texts through a processor, against a direct client that tokenizes, pads and pools by itself."""

import queue
import time
from functools import partial

import numpy as np
import tritonclient.grpc as triton

from benchmarks.measuring import Figure, best_of, ratios, seconds
from benchmarks.throughput import real_texts
from tritonq_workers.devstack.backends import served_models
from tritonq_workers.devstack.demo import repository as minilm
from tritonq_workers.devstack.demo.embed import Embed
from tritonq_workers.devstack.triton import TritonServer

_BATCH = 32


def processor(rig):
    work, texts = "all-MiniLM-L6-v2 as ONNX, 2,000 docstring summaries", real_texts()
    models = minilm.build_repository(rig.folder / "onnx")
    url = rig.enter_context(TritonServer(models, rig.folder, packages=served_models(models).packages)).url
    client = rig.queue(url, models=minilm.worker_env()["TRITONQ_MODELS"]).client
    steps = Embed(str(minilm.download(minilm.TOKENIZER)))
    direct = partial(_in_arrival_order, triton.InferenceServerClient(url), steps)

    some = texts[: 4 * _BATCH]
    windows = {window: partial(direct, some, window) for window in (1, 2, 4)}
    window, _ = best_of(windows, direct(some, 1), tries=1)
    client.infer("minilm", some)
    # The two check each other, since a separate run for the right answer would take as long as a round.
    times = {"tritonq": [], "direct": []}
    for _ in range(min(2, rig.rounds)):
        started = time.perf_counter()
        embeddings = client.submit("minilm", texts).result()["EMBEDDING"]
        times["tritonq"].append(time.perf_counter() - started)
        times["direct"].append(seconds(partial(direct, texts, window), embeddings, atol=1e-4))
    speeds = {name: [len(texts) / each for each in taken] for name, taken in times.items()}
    return [
        Figure(work, "tritonq", speeds["tritonq"], "rows/s", note="through a processor"),
        Figure(work, "direct", speeds["direct"], "rows/s", note=f"window {window}"),
        Figure(work, "tritonq / direct", ratios(times["direct"], times["tritonq"]), "x", 1.5, aim=2.5),
    ]


def _in_arrival_order(client, steps, texts, window):
    """Runs the same tokenizer and pooling as the processor, with `window` requests in flight."""
    answers, embeddings = queue.SimpleQueue(), np.empty((len(texts), 384), np.float32)
    starts = range(0, len(texts), _BATCH)

    def deliver(start, tokens, result, error):
        answers.put((start, tokens, result, error))

    for number in range(len(starts) + window):
        if number >= window:
            start, tokens, result, error = answers.get()
            if error:
                raise error
            outputs = {"last_hidden_state": result.as_numpy("last_hidden_state")}
            embeddings[start : start + _BATCH] = steps.postprocess(outputs, tokens)["EMBEDDING"]
        if number < len(starts):
            tokens = steps.preprocess({"TEXT": texts[starts[number] :][:_BATCH]})
            inputs = [
                triton.InferInput(n, a.shape, "INT64").set_data_from_numpy(a) for n, a in tokens.items()
            ]
            client.async_infer(minilm.TRITON_MODEL, inputs, partial(deliver, starts[number], tokens))
    return embeddings
