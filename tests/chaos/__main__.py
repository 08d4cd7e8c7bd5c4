"""The long chaos run."""

import argparse
import shutil
import sys
import tempfile
from pathlib import Path

from tests.chaos.run import run_chaos
from tests.site import Site
from tritonq_workers.settings import WorkerSettings

parser = argparse.ArgumentParser("python -m tests.chaos", description=__doc__)
parser.add_argument("--seed", type=int, default=1)
parser.add_argument("--jobs", type=int, default=80_000, help="at least this many")
parser.add_argument("--faults", type=int, default=224)
parser.add_argument(
    "--lease-seconds", type=float, default=WorkerSettings.model_fields["lease_seconds"].default
)

folder = Path(tempfile.mkdtemp(prefix="tritonq-chaos-"))
with Site(folder, None, None) as site:
    report = run_chaos(site, **vars(parser.parse_args()))

print(f"{report.jobs.total():,} jobs of {report.rows:,} rows in {report.seconds:.0f} s: {dict(report.jobs)}")
print(f"{report.faults.total()} faults: {dict(report.faults)}")
print(f"{report.rescues} tasks rescued from lost workers; Triton crashed {report.triton_crashes} times")
print(f"{report.shared_memory_calls:,} of {report.calls:,} answered calls went through shared memory")
print(
    f"{report.bursts:,} bursts were answered, and running slices took more rows {report.extensions:,} times"
)
print(f"{len(report.problems)} jobs lost, stuck, failed or wrong", *report.problems[:20], sep="\n  ")
print(f"{len(report.lasting_keys)} keys left without expiry", *report.lasting_keys[:20], sep="\n  ")
print(f"{report.jobs_on_s3:,} jobs used S3, and left {len(report.objects_left)} objects after their deletion")
if (
    report.problems
    or report.lasting_keys
    or report.objects_left
    or not (report.shared_memory_calls and report.bursts and report.extensions)
):
    sys.exit(f"The logs are in {folder}")
shutil.rmtree(folder)
