"""Checks each replica and model, as this host reaches them."""

from collections.abc import Collection, Iterator
from contextlib import closing

from tritonq.core.errors import InvalidSettings
from tritonq.store.health import ModelReplica
from tritonq_workers.ops.doctor.findings import Finding, ok, problem, warning
from tritonq_workers.planning.padding import Padding
from tritonq_workers.planning.spec import ModelSpec
from tritonq_workers.planning.validation import JobRejected
from tritonq_workers.planning.view import view_of
from tritonq_workers.processors.pool import Processors
from tritonq_workers.settings import ModelSettings, WorkerSettings
from tritonq_workers.triton.credentials import read_token
from tritonq_workers.triton.failures import TritonError
from tritonq_workers.triton.pool import Description, ReplicaPool, ReplicaPools, Unavailable, addresses_of
from tritonq_workers.triton.region import Region
from tritonq_workers.triton.registration import register, unregister_removed
from tritonq_workers.triton.replica import Replica

_REACH = (
    "start Triton, or correct triton_url (host:port is gRPC, a URL is HTTP) and the TLS and header settings"
)


def check_triton(settings: WorkerSettings, broken: Collection[ModelReplica] = ()) -> Iterator[Finding]:
    """`broken` has what the workers know better than Triton does."""
    pools = ReplicaPools(settings)
    for pool in pools.all:
        own = [settings.of_model(model) for model in settings.models if pools.of(model) is pool]
        connection = settings if pool is pools.default else own[0]
        yield from _check_connection(connection)
        pool.list_all()
        for replica in pool.replicas:
            yield _check_replica(replica, others_up=any(not each.problem for each in pool.replicas))
        if connection.triton_shared_memory is True:
            yield from map(_check_shared_memory, pool.up)
    for model in sorted(pools.default.listed() | set(settings.models)):
        if any(not replica.problem for replica in pools.of(model).replicas):
            yield from _check_model(model, pools.of(model), settings, broken)


def _check_connection(settings: ModelSettings) -> Iterator[Finding]:
    for url in settings.triton_url:
        if not addresses_of(url):
            yield problem(f"the name in {url} has no address", "correct triton_url")
    if (file := settings.triton_token_file) and not read_token(file):
        yield problem(f"{file} holds no token that can be sent", "write the token there, alone on one line")


def _check_replica(replica: Replica, *, others_up: bool) -> Finding:
    if replica.problem:
        return (warning if others_up else problem)(f"{replica.address} is down: {replica.problem}", _REACH)
    try:
        version = replica.ask("ServerMetadata").version
    except TritonError as error:
        version = f"({error})"
    if not replica.lists_models:
        return warning(
            f"Triton {version} at {replica.address} closes its model index to us, so jobs for a mistyped "
            "model wait until their deadline",
            "if its model-repository protocol is restricted, put that key in triton_headers",
        )
    return ok(f"Triton {version} at {replica.address}")


def _check_shared_memory(replica: Replica) -> Finding:
    try:
        with closing(Region()) as region:
            why = register(replica, region)
        unregister_removed(replica)
    except (OSError, TritonError) as error:
        why = str(error)
    if why is None:
        return ok(f"Triton at {replica.address} shares memory with this host")
    return warning(
        f"shared memory with Triton at {replica.address} is off: {why}",
        'correct that, or set triton_shared_memory = "auto"',
    )


def _check_model(
    model: str, pool: ReplicaPool, worker_settings: WorkerSettings, broken: Collection[ModelReplica]
) -> Iterator[Finding]:
    settings, in_triton = worker_settings.of_model(model), worker_settings.triton_name(model)
    try:
        version = pool.resolve(in_triton, None, load=False).version
        described = pool.describe(in_triton, version)
    except JobRejected as error:
        yield problem(str(error), f"correct or remove [models.{model}] in the settings")
        return
    except Unavailable as why:
        if settings.load_on_demand:
            yield ok(f"{why}, and its first job loads it")
        else:
            yield warning(
                f"{why}, so its jobs wait", f"`tritonq models load {in_triton}`, or set load_on_demand"
            )
        return
    if misfit := _misfit(model, described.spec, worker_settings):
        yield misfit
        return
    if described.spec.decoupled and not pool.has_streams:
        yield warning(
            f"model {model!r} is decoupled, so its jobs fail over HTTP",
            f"set triton_url to Triton's gRPC host:port in [models.{model}]",
        )
        return
    serving = pool.serving(in_triton, version)
    if lacking := [each.address for each in pool.replicas if not each.problem and each not in serving]:
        yield warning(
            f"model {model!r} version {version} is not ready on {', '.join(lacking)}",
            "give the replicas the same model repository, and see their logs",
        )
    elif not any((each.model, each.version) == (in_triton, version) for each in broken):
        yield ok(f"model {model!r} version {version} is ready")
    yield from _check_fit(model, described, settings)
    spec = described.spec
    if spec.takes_batches and not spec.dynamic_batching and settings.share_requests is None:
        yield ok(
            f"model {model!r} has no dynamic_batching, so each small job gets a request of its own: if row i "
            "of every output depends only on row i of the input, share_requests = true makes them faster"
        )


def _misfit(model: str, spec: ModelSpec, settings: WorkerSettings) -> Finding | None:
    """Returns why the model's processor or padding cannot work, if that is so."""
    own = settings.of_model(model)
    try:
        declared = Processors(settings).load(model, keep_running=False) if own.processor else None
        Padding.of(view_of(spec, model, settings, declared), own)
    except InvalidSettings as error:
        return problem(str(error), "no worker can start on this host until the processor loads")
    except JobRejected as error:
        return problem(str(error))
    return None


def _check_fit(model: str, described: Description, settings: ModelSettings) -> Iterator[Finding]:
    """Warns of settings that Triton silently ignores."""
    batching = described.config.get("dynamic_batching", {})
    if settings.triton_priority > int(batching.get("priority_levels", 0)):
        yield warning(
            f"model {model!r} has no priority level {settings.triton_priority}, and ignores triton_priority",
            "set dynamic_batching.priority_levels in its configuration",
        )
    policies = [batching.get("default_queue_policy", {}), *batching.get("priority_queue_policy", {}).values()]
    # A request can only shorten the timeout that the policy has.
    limits = [
        each.get("default_timeout_microseconds", 0) for each in policies if each.get("allow_timeout_override")
    ]
    if (timeout := settings.triton_queue_timeout) and 1e6 * timeout > max(map(int, limits), default=0):
        yield warning(
            f"model {model!r} ignores triton_queue_timeout",
            "give its queue policy allow_timeout_override, and a longer default_timeout_microseconds",
        )
