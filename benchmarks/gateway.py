"""The gateway under 200 concurrent clients, and its memory for one large job.

It needs a running stack with a model `double` (X to Y = 2X, FP32, dims [384]) and a gateway with no keys:

    python benchmarks/gateway.py URL PID
"""

import asyncio
import http.client
import json
import sys
import threading
import time
from collections.abc import Awaitable, Callable
from pathlib import Path
from urllib.parse import urlsplit

import numpy as np
import orjson
import uvloop

CLIENTS, JOBS_A_CLIENT, WARM_UP_JOBS = 200, 15, 2
WIDTH = 384
MIB = 1 << 20
LARGE_ROWS = -(-256 * MIB // (4 * WIDTH))
BLOCK_ROWS = 1024
JSON_LENGTH = "Inference-Header-Content-Length"


def measure(gateway_url: str, gateway_pid: int) -> dict[str, float]:
    """A `job` is a submit and a fetch of its result, and an `infer` is one request. Each has one JSON row."""
    port = urlsplit(gateway_url).port
    if urlsplit(gateway_url).hostname != "127.0.0.1" or port is None:
        raise ValueError("the gateway must run on this machine, as http://127.0.0.1:PORT")
    jobs_per_s, job_p99 = uvloop.run(_load(port, _job))
    infers_per_s, infer_p99 = uvloop.run(_load(port, _infer))
    with _PeakMemory(gateway_pid) as memory:
        started = time.perf_counter()
        _large_job(port)
        seconds = time.perf_counter() - started
    return {
        "jobs_per_s": jobs_per_s,
        "job_p99_ms": job_p99,
        "infers_per_s": infers_per_s,
        "infer_p99_ms": infer_p99,
        "large_job_added_mib": memory.added / MIB,
        "large_job_s": seconds,
    }


class _Caller:
    """Just enough HTTP on one connection. A full client would cost more CPU than the gateway does."""

    def __init__(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self._reader, self._writer = reader, writer

    async def ask(self, line: str, body: bytes = b"", headers: str = "") -> dict:
        head = f"{line} HTTP/1.1\r\nHost: gateway\r\n{headers}Content-Length: {len(body)}\r\n\r\n"
        self._writer.write(head.encode() + body)
        reply = await self._reader.readuntil(b"\r\n\r\n")
        length = reply.lower().partition(b"\r\ncontent-length:")[2].partition(b"\r")[0]
        answer = await self._reader.readexactly(int(length))
        if not reply.startswith(b"HTTP/1.1 20"):
            raise RuntimeError(f"{line} got {reply[9:12].decode()}: {answer.decode()}")
        return orjson.loads(answer)


async def _job(caller: _Caller, body: bytes) -> dict:
    status = await caller.ask("POST /v2/models/double/jobs", body)
    return await caller.ask(f"GET /v2/jobs/{status['id']}/result", headers="Prefer: wait=60\r\n")


async def _infer(caller: _Caller, body: bytes) -> dict:
    return await caller.ask("POST /v2/models/double/infer", body)


async def _load(port: int, run: Callable[[_Caller, bytes], Awaitable[dict]]) -> tuple[float, float]:
    """Jobs a second, and the 99th percentile of a job's milliseconds."""
    links = [await asyncio.open_connection("127.0.0.1", port) for _ in range(CLIENTS)]
    rows = np.random.default_rng(0).integers(0, 1024, (CLIENTS, WIDTH)) / 1024
    seconds: list[float] = []

    async def client(number: int, jobs: int) -> None:
        caller, row = _Caller(*links[number]), rows[number].copy()
        for job in range(jobs):
            row[0] = job
            tensor = {"name": "X", "datatype": "FP32", "shape": [1, WIDTH], "data": row}
            request = {"inputs": [tensor], "options": {"result_ttl": 60}}
            body = orjson.dumps(request, option=orjson.OPT_SERIALIZE_NUMPY)
            started = time.perf_counter()
            result = await run(caller, body)
            seconds.append(time.perf_counter() - started)
            _check(np.array(result["outputs"][0]["data"], np.float32), row)

    try:
        await asyncio.gather(*(client(number, WARM_UP_JOBS) for number in range(CLIENTS)))
        seconds.clear()
        started = time.perf_counter()
        await asyncio.gather(*(client(number, JOBS_A_CLIENT) for number in range(CLIENTS)))
        return len(seconds) / (time.perf_counter() - started), 1000 * float(np.percentile(seconds, 99))
    finally:
        for _, writer in links:
            writer.close()


def _large_job(port: int) -> None:
    def blocks():
        for start in range(0, LARGE_ROWS, BLOCK_ROWS):
            numbers = np.arange(start, min(start + BLOCK_ROWS, LARGE_ROWS), dtype=np.float32)
            yield numbers[:, None] + np.arange(WIDTH, dtype=np.float32)

    size = 4 * WIDTH * LARGE_ROWS
    tensor = {"name": "X", "datatype": "FP32", "shape": [LARGE_ROWS, WIDTH]}
    head = json.dumps({"inputs": [tensor | {"parameters": {"binary_data_size": size}}]}).encode()
    link = http.client.HTTPConnection("127.0.0.1", port, timeout=300)

    def ask(method: str, path: str, headers: dict, body: object = None) -> http.client.HTTPResponse:
        link.request(method, path, body, headers)
        if (reply := link.getresponse()).status >= 300:
            raise RuntimeError(f"{method} {path} got {reply.status}: {reply.read().decode()}")
        return reply

    def upload():
        yield head
        yield from (block.tobytes() for block in blocks())

    headers = {JSON_LENGTH: len(head), "Content-Length": len(head) + size}
    job = f"/v2/jobs/{json.load(ask('POST', '/v2/models/double/jobs', headers, upload()))['id']}"
    reply = ask("GET", f"{job}/result", {"Prefer": "wait=60", "Accept": "application/octet-stream"})
    reply.read(int(reply.headers[JSON_LENGTH]))
    for block in blocks():
        _check(np.frombuffer(reply.read(block.nbytes), np.float32), block.ravel())
    ask("DELETE", job, {})
    link.close()


def _check(answer: np.ndarray, given: np.ndarray) -> None:
    if not np.array_equal(answer, 2 * given):
        raise RuntimeError("the gateway gave a wrong answer")


class _PeakMemory:
    """How far a process's anonymous resident memory rises. Pages of temporary files are not part of it."""

    def __init__(self, pid: int) -> None:
        self._status = Path(f"/proc/{pid}/status")
        self._over = threading.Event()
        self._sampler = threading.Thread(target=self._sample)
        self._before, self.added = self._now(), 0

    def __enter__(self) -> "_PeakMemory":
        self._sampler.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._over.set()
        self._sampler.join()

    def _sample(self) -> None:
        while not self._over.wait(0.005):
            self.added = max(self.added, self._now() - self._before)

    def _now(self) -> int:
        return 1024 * int(self._status.read_text().partition("RssAnon:")[2].split()[0])


if __name__ == "__main__":
    print(json.dumps(measure(sys.argv[1], int(sys.argv[2])), indent=2))
