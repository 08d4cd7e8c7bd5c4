"""Runs the cases, each on fresh servers, and prints one table."""

import argparse
import os
import sys
from functools import partial
from tempfile import TemporaryDirectory

from benchmarks import (
    batch,
    finding,
    footprint,
    gateway_limits,
    idle,
    processor,
    recovery,
    report,
    scaling,
    slow_models,
    tenants,
    throughput,
    traffic,
)
from benchmarks.rig import Rig

CASES = {
    "parameters": partial(traffic.one_row_jobs, instances=1, own_parameters=True),
    "parameters-4": partial(traffic.one_row_jobs, instances=4, own_parameters=True),
    "shapes": partial(traffic.one_row_jobs, instances=1, own_parameters=False),
    "shapes-4": partial(traffic.one_row_jobs, instances=4, own_parameters=False),
    "generations": traffic.generations,
    "self-batching": slow_models.self_batching,
    "idle-model": slow_models.idle_model,
    "distant": slow_models.distant_triton,
    "retried": slow_models.retried_jobs,
    "large": throughput.large_job,
    "images": throughput.images,
    "large-folder": throughput.large_job_in_folder,
    "images-folder": partial(throughput.images, in_folder=True),
    "4gb-folder": partial(footprint.larger_than_redis, on_s3=False),
    "4gb-s3": partial(footprint.larger_than_redis, on_s3=True),
    "batch": batch.against_a_script,
    "batch-10x": batch.ten_times,
    "map": batch.through_a_small_redis,
    "tenants-backlog": tenants.behind_a_backlog,
    "tenants-weights": tenants.weights,
    "tenants-many": tenants.many_tenants,
    "pages": finding.pages,
    "bulk": finding.bulk,
    "index": finding.index_size,
    "small": throughput.small_jobs,
    "latency": throughput.round_trip,
    "minilm": throughput.minilm,
    "processor": processor.processor,
    "replicas": scaling.replicas,
    "overtaking": scaling.small_behind_large,
    "memory": footprint.gibibyte,
    "growth": scaling.growth,
    "waiters": footprint.waiters,
    "large-aof": partial(throughput.large_job, persistent=True),
    "small-aof": partial(throughput.small_jobs, persistent=True),
    "gateway": footprint.gateway,
    "gateway-readers": gateway_limits.idle_readers,
    "gateway-uploads": gateway_limits.stalled_uploads,
    "redis": footprint.redis_cost,
    "idle": idle.idle,
    "recovery": recovery.recovery,
    "pools": scaling.pools,
}


def main():
    parser = argparse.ArgumentParser("python -m benchmarks", description=__doc__)
    parser.add_argument("cases", nargs="*", metavar="CASE", help=f"some of: {', '.join(CASES)}")
    parser.add_argument(
        "--rounds", type=int, default=5, help="slow cases take at most 3, `large` at least 15, `distant` 100"
    )
    parser.add_argument("--chart", metavar="FILE", help="also draw the comparisons with the peers")
    arguments = parser.parse_args()
    if unknown := set(arguments.cases) - set(CASES):
        parser.error(f"no such case: {', '.join(unknown)}")
    for name in [name for name in os.environ if name.startswith("TRITONQ_") and "_STACK_" not in name]:
        del os.environ[name]

    print(report.HEADER)
    figures = []
    for name in arguments.cases or CASES:
        with TemporaryDirectory(prefix="tritonq-bench-") as folder, Rig(folder, arguments.rounds) as rig:
            measured = CASES[name](rig)
        print(*report.table_rows(measured), sep="\n", flush=True)
        figures += measured
    if arguments.chart:
        report.draw_chart(figures, arguments.chart)
    return any(figure.met is False for figure in figures)


if __name__ == "__main__":
    sys.exit(main())
