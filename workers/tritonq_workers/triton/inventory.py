"""What one Triton server has said about its models, and the ways to ask it.

Triton answers from memory about one model, and about the models that are loaded. Its repository index lists
the storage at each call, and holds up every other question meanwhile. So the index is read seldom, and no
caller depends on a prompt answer if an earlier one is known.
"""

import math
import threading
import time
from collections.abc import Callable
from functools import partial
from typing import Any

from tritonq_workers.triton.failures import Cause, Failure, TritonError
from tritonq_workers.triton.question import ASK_SECONDS, PROMPT_SECONDS, Question
from tritonq_workers.triton.transport import Transport

LISTING_SECONDS = 600.0
"""The deadline of a question, which may have to wait for a listing of slow storage."""
_INDEX, _LOADED = ("RepositoryIndex",), ("ModelStatistics",)
_MOST_REMEMBERED = 8192
_DISTANT_SECONDS, _DISTANT_GRACE_SECONDS = 0.02, 1.5


class Inventory:
    """Its dictionaries are replaced and never changed, so that any thread may read them."""

    def __init__(self, transport: Transport) -> None:
        self.ready: dict[str, set[str]] = {}
        """The versions of each model that the server has loaded."""
        self.not_ready: dict[str, dict[str, str]] = {}
        """The other versions in its index, with the reason."""
        self.indexed: set[str] = set()
        """The models in its index, which omits those that have no folder in the repository."""
        self.ambiguous: set[str] = set()
        """Names that several namespaces use, and that no request can therefore reach."""
        self.lists_models = self.lists_loaded = self.answers_by_name = True
        """Whether the server lets us read its index, its statistics and a model's metadata."""
        self._transport, self._lock = transport, threading.RLock()
        self._questions: dict[tuple[str, ...], Question] = {}
        self._configs: dict[tuple[str, str], Any] = {}
        self._missed_at: dict[str, float] = {}
        self._last_answered: dict[tuple[str, ...], Question] = {}
        self._quickest_answer = math.inf

    @property
    def has_only_index(self) -> bool:
        """Whether the index is our only way to learn that a model is ready."""
        return not (self.answers_by_name or self.lists_loaded)

    @property
    def has_listed(self) -> bool:
        """Whether `ready` comes from a list of all models, and not only from questions by name."""
        last = self._questions.get(_LOADED if self.lists_loaded else _INDEX)
        return last is not None and last.wait(0) and last.failure is None

    def ask_about(self, model: str, max_age: float) -> Question:
        """Asks which versions of a model are ready, unless that was asked within `max_age` seconds."""
        question = self._ask_ahead(("ModelMetadata", model), max_age, partial(self._record_model, model))
        return question if self.answers_by_name else self.ask_for_loaded(max_age)

    def ask_for_loaded(self, max_age: float | None = None) -> Question:
        """Asks which models are loaded. Triton's statistics name them all, without a look at the storage."""
        if max_age is None:
            max_age = self._spacing(_LOADED, times=200, least=0.9, most=10)
        return self._ask(_LOADED, max_age, self._record_loaded)

    def ask_for_index(self, max_age: float | None = None) -> Question:
        """Reads the index. By default it does so only when the next routine reading is due."""
        if max_age is None:
            max_age = self._spacing(_INDEX, times=300, least=60 if self.lists_loaded else 5, most=600)
        return self._ask(_INDEX, max_age, self._record_index)

    def look_for(self, model: str, *, to_load: bool = False, max_age: float = 0) -> Question:
        """Reads the index to learn why a model is not ready. Repeated calls share a recent reading."""
        now = time.monotonic()
        max_age = self._spacing(_INDEX, times=30, least=max_age, most=300)
        if to_load or model not in self.not_ready:  # A reading from before the first miss could mislead.
            max_age = min(max_age, now - self._missed_at.setdefault(model, now))
        return self.ask_for_index(max_age)

    def config(self, model: str, version: str, max_age: float) -> Any:
        """Returns a model's configuration. If Triton is slow, the last one serves, unless `max_age` is 0."""

        def record(answer: Any) -> None:
            if not isinstance(answer, Failure):
                self._configs[model, version] = answer.config

        key = ("ModelConfig", model, version)
        question = self._ask_ahead(key, max_age, record)
        has_earlier = bool(max_age) and (model, version) in self._configs
        if not (question.wait(PROMPT_SECONDS if has_earlier else ASK_SECONDS) or has_earlier):
            raise TritonError(Failure(Cause.TIMEOUT, f"it is slow to describe model {model!r}"))
        if question.failure:
            self._questions.pop(key, None)
            raise TritonError(question.failure)
        return self._configs[model, version]

    def _spacing(self, key: tuple[str, ...], *, times: float, least: float, most: float) -> float:
        """Returns the seconds between two such questions: the longer Triton takes, the rarer they are."""
        last = self._questions.get(key)
        return min(most, max(least, times * last.seconds if last else 0))

    def _ask_ahead(self, key: tuple[str, ...], max_age: float, record: Callable[[Any], None]) -> Question:
        """Like `_ask`, but while a distant server's answer is on its way, it may return a recent one."""
        if (last := self._questions.get(key)) and last.answered(0):
            self._last_answered[key], self._quickest_answer = last, min(self._quickest_answer, last.seconds)
        question, earlier = self._ask(key, max_age, record), self._last_answered.get(key)
        if not (max_age and earlier) or question.wait(0) or self._quickest_answer < _DISTANT_SECONDS:
            return question
        is_recent = time.monotonic() - earlier.asked_at < max_age + _DISTANT_GRACE_SECONDS
        return earlier if is_recent and not earlier.failure else question

    def _ask(self, key: tuple[str, ...], max_age: float, record: Callable[[Any], None]) -> Question:
        """`key` is the method, and then the model's name and version if it takes them."""
        since = time.monotonic() - max_age
        with self._lock:
            last = self._questions.get(key)
            # A second question would only queue behind one that is late.
            if last and (last.is_late or (last.asked_at >= since and not last.is_lost)):
                return last
            if len(self._questions) > _MOST_REMEMBERED:  # Jobs can name any number of models.
                self._questions, self._missed_at, self._last_answered = {}, {}, {}
            method, *values = key
            fields = dict(zip(("name", "version"), values, strict=False))
            question = Question(self._transport.manage(method, fields, LISTING_SECONDS), record)
            self._questions[key] = question
            return question

    def _record_model(self, model: str, answer: Any) -> None:
        failure = answer if isinstance(answer, Failure) else None
        self.answers_by_name = not (failure and failure.is_forbidden)
        if self.answers_by_name:
            with self._lock:
                is_ambiguous = failure and failure.is_ambiguous
                self.ambiguous = self.ambiguous | {model} if is_ambiguous else self.ambiguous - {model}
                self._set_ready(self.ready | {model: set() if failure else set(answer.versions)})

    def _record_loaded(self, answer: Any) -> None:
        self.lists_loaded = not isinstance(answer, Failure)
        if self.lists_loaded:
            ready: dict[str, set[str]] = {}
            for model in answer.model_stats:
                ready.setdefault(model.name, set()).add(model.version)
            with self._lock:
                self._set_ready(ready)

    def _record_index(self, answer: Any) -> None:
        self.lists_models = not isinstance(answer, Failure)
        ready: dict[str, set[str]] = {}
        not_ready: dict[str, dict[str, str]] = {}
        for model in answer.models if self.lists_models else ():
            versions = ready.setdefault(model.name, set())
            if model.state == "READY":
                versions.add(model.version)
            else:
                reason = model.reason or model.state.lower() or "not loaded"
                not_ready.setdefault(model.name, {})[model.version] = reason
        with self._lock:
            self.indexed, self.not_ready = set(ready), not_ready
            self._set_ready(self.ready | ready)

    def _set_ready(self, versions: dict[str, set[str]]) -> None:
        ready = {model: each for model, each in versions.items() if each and model not in self.ambiguous}
        for model in list(self._missed_at):
            if ready.get(model) != self.ready.get(model):
                self._missed_at.pop(model, None)
        self.ready = ready
