"""Checks whether Redis will keep the jobs."""

from collections.abc import Iterator, Mapping

from tritonq.core.errors import StoreUnavailable
from tritonq.core.settings import MIB
from tritonq.store.connection import Connection, check_version
from tritonq_workers.ops.doctor.findings import Finding, ok, problem, warning
from tritonq_workers.settings import WorkerSettings

_ADMIT_UP_TO = 0.7
"""As in `admission.lua`."""
_LOW_PRIORITY_SHARE = 0.8
Info = Mapping[str, str]


def check_redis(settings: WorkerSettings, redis: Connection) -> Iterator[Finding]:
    redis.now_ms()  # Raises if Redis is down, which must not be taken for a hidden INFO.
    try:
        info = redis.info()
    except StoreUnavailable:
        yield warning(
            f"Redis at {redis.address} hides INFO, so tritonq cannot tell when its memory runs out",
            "give the user +info",
        )
        return
    check_version(info, redis.address)
    yield ok(f"Redis {info['redis_version']} at {redis.address}")
    yield from check_info(info, settings)
    if info["role"] == "master":
        redis.check_rights()


def check_info(info: Info, settings: WorkerSettings) -> Iterator[Finding]:
    yield from _topology(info, settings)
    if (policy := info["maxmemory_policy"]) == "noeviction":
        yield ok("it evicts no keys")
    else:
        yield warning(
            f"it evicts keys when it is full ({policy}; {info['evicted_keys']} so far), which loses jobs",
            "set maxmemory-policy noeviction",
        )
    yield _persistence(info)
    yield _memory(info, settings)


def _topology(info: Info, settings: WorkerSettings) -> Iterator[Finding]:
    if info.get("cluster_enabled") == "1":
        yield problem("it is a Redis Cluster, which Celery cannot use", "use one primary, with Sentinel")
    replicas, wanted = int(info["connected_slaves"]), settings.wait_for_replicas
    if info["role"] != "master":
        yield problem("it is a read-only replica", "point TRITONQ_REDIS_URL at the primary or its Sentinels")
    elif replicas < wanted:
        yield problem(
            f"it has {replicas} replicas and wait_for_replicas is {wanted}, so every submit raises an error",
            "bring the replicas back, or lower wait_for_replicas",
        )
    elif settings.redis.service and not replicas:
        yield warning("it has no replica that the Sentinels could fail over to", "start one with replicaof")
    elif replicas:
        yield ok(f"it has {replicas} replicas, and a submit waits for {wanted}")


def _persistence(info: Info) -> Finding:
    if info["aof_enabled"] != "1":
        return warning(
            "it has no append-only file, so a restart loses the jobs since its last snapshot, or all",
            "set appendonly yes, as configs/redis.conf does",
        )
    if info["aof_last_write_status"] != "ok":
        return problem("it cannot write its append-only file, and refuses jobs", "free or mend its disk")
    return ok("it keeps an append-only file")


def _memory(info: Info, settings: WorkerSettings) -> Finding:
    used = int(info["used_memory"]) - int(info.get("mem_not_counted_for_evict", 0))
    ceiling = int(info["maxmemory"])
    if not ceiling:
        return warning(
            f"it uses {used / MIB:,.0f} MiB and has no maxmemory, so the kernel may kill it when it grows",
            "set maxmemory to about half of the memory that Redis may use",
        )
    limit = settings.max_store_bytes or _ADMIT_UP_TO * ceiling
    usage = f"it uses {used / MIB:,.0f} MiB, and jobs are refused past {limit / MIB:,.0f} MiB"
    fix = "raise maxmemory (and max_store_bytes, if set), shorten result_ttl, or add workers"
    if used >= limit:
        return problem(usage, fix)
    return warning(usage, fix) if used >= _LOW_PRIORITY_SHARE * limit else ok(usage)
