"""Finds out whether a Triton server is up, and replaces a connection that has gone silent.

Triton answers health checks on the thread that also lists its model repository, which can take many seconds.
So a health check that is late proves nothing. An inference request that names no model then decides, because
Triton refuses that at once, on other threads. gRPC's pings are no use here: Triton drops a client that sends
them more often than every five minutes.
"""

import logging
from collections.abc import Generator

from tritonq_workers.triton.failures import Cause, TritonError
from tritonq_workers.triton.question import ASK_SECONDS, PROMPT_SECONDS, Question
from tritonq_workers.triton.transport import Transport

_SILENCE_SECONDS = 8.0
_log = logging.getLogger(__name__)


def silence_seconds(keepalive: float | None) -> float:
    """Returns for how long a connection may leave a check unanswered before it is replaced."""
    return max(_SILENCE_SECONDS, 2 * (keepalive or 0))


class HealthCheck:
    def __init__(self, address: str, transport: Transport, keepalive: float | None) -> None:
        self._address, self._transport = address, transport
        self._silence_seconds = silence_seconds(keepalive)
        self._probe: Question | None = None

    def run(self) -> Generator[None, None, str | None]:
        """Returns why the server is down, or None. It yields before each wait, to let other checks send."""
        live = self._transport.manage("ServerLive", {}, PROMPT_SECONDS)
        yield
        try:
            problem = None if live.result().live else "it is shutting down"
        except TritonError as error:
            if error.failure.cause is Cause.TIMEOUT or error.failure.is_answer:
                return (yield from self._try_inference())
            problem = str(error)
        self._probe = None
        return problem

    def _try_inference(self) -> Generator[None, None, str | None]:
        probe = self._probe or Question(self._transport.manage("ModelInfer", {}, self._silence_seconds))
        yield
        if not probe.wait(ASK_SECONDS):
            self._probe = probe
            return "it does not answer"
        self._probe = None
        if probe.failure is None or probe.failure.is_from_triton:
            return None
        if probe.failure.cause is not Cause.TIMEOUT:
            return probe.failure.message
        _log.warning("Triton at %s was silent for %g s: reconnecting", self._address, self._silence_seconds)
        self._transport.reconnect()
        return (yield from self.run())
