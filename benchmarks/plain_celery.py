"""The plain Celery peer: a task a job, with msgpack-numpy tensors in the message and the result backend."""

import os
from functools import cache, partial

import msgpack
import msgpack_numpy
from celery import Celery
from kombu.serialization import register

from benchmarks.direct import Direct

register(
    "numpy",
    partial(msgpack.packb, default=msgpack_numpy.encode),
    partial(msgpack.unpackb, object_hook=msgpack_numpy.decode),
    "application/x-msgpack-numpy",
    "binary",
)


@cache
def triton():
    return Direct(os.environ["BENCH_TRITON_URL"], "double")


def infer(rows):
    return triton().run(rows, window=16)


def make_app(redis_url):
    app = Celery("plain", broker=redis_url, backend=redis_url, set_as_current=False)
    app.conf.update(task_serializer="numpy", result_serializer="numpy", accept_content=["numpy", "json"])
    app.task(infer, name="infer", shared=False)
    return app


if __name__ == "__main__":
    import sys

    quiet = ["--without-gossip", "--without-mingle", "--without-heartbeat", "--loglevel=WARNING"]
    app = make_app(os.environ["BENCH_REDIS_URL"])
    app.set_current()
    app.worker_main(["worker", *quiet, *sys.argv[1:]])
