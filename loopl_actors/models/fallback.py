"""A model that stands for several, and uses the first of them that works."""

import contextlib
import math
import threading
from collections.abc import AsyncGenerator, Iterator
from time import monotonic
from typing import Literal

from loopl_actors.models.adapter import ModelAdapter, async_events
from loopl_actors.protocol.errors import (
    ContextWindowOverflowError,
    LooplError,
    ModelThrottledError,
    ModelUnavailableError,
    RequestRejectedError,
    describe,
)
from loopl_actors.protocol.model import Model, ModelRequest
from loopl_actors.protocol.stream import Fallback, ModelEvent


class _Candidate(ModelAdapter):
    """A model, and what is known of it. One that failed is passed over until `retry_at`."""

    retry_at, cause = -math.inf, ""

    @property
    def name(self) -> str:
        return str(getattr(self.model, "name", None) or type(self.model).__name__)


class FallbackModel(Model):
    """Asks each model in turn, and moves on at once from one that is down, throttled or crashed.

    A model that failed is passed over for `cooldown` seconds, or for as long as its server asked.
    Only when all have failed does the loop hear of it, and back off.
    """

    def __init__(self, *models: Model, cooldown: float = 60) -> None:
        if len(models) < 2:
            raise TypeError("FallbackModel takes two or more models, as in FallbackModel(a, b)")
        if not (isinstance(cooldown, int | float) and cooldown >= 0):
            raise ValueError(f"cooldown is a number of seconds, 0 or more, not {cooldown!r}")
        self.models, self.cooldown = models, cooldown
        self._candidates = [_Candidate(model) for model in models]
        self._lock = threading.Lock()

    @property
    def name(self) -> str:
        """The first model's. An event names any other that is asked."""
        return self._candidates[0].name

    @property
    def provider(self) -> str:
        return getattr(self.models[0], "provider", "loopl")

    @property
    def context_length(self) -> int:  # type: ignore[override]
        """That of the model to be asked next, so a small one cuts a window only in an outage."""
        return self._next().context_length

    @property
    def takes_hints(self) -> bool:
        """Only the first model does, since the next prompt may come when an outage is over."""
        return self._next() is self._candidates[0] and self._candidates[0].takes_hints

    @property
    def vision(self) -> bool:  # type: ignore[override]
        """The first model's. A later one that cannot see is not asked about a prompt's image."""
        return self._candidates[0].vision

    async def stream(self, request: ModelRequest) -> AsyncGenerator[ModelEvent, None]:
        first, errors = self._candidates[0], dict[_Candidate, LooplError]()
        cause = ""
        for candidate in self._in_turn():
            if errors or candidate is not first:
                yield Fallback(candidate.name, cause or first.cause)
            try:
                reply = async_events(candidate.model, candidate.suited(request))
                async with contextlib.aclosing(reply) as events:
                    async for event in events:
                        yield event
            except (ContextWindowOverflowError, RequestRejectedError) as error:
                # A wrong setting must not send every request elsewhere. But what a later model
                # refuses, another may take, or the first once it is back.
                candidate.retry_at = -math.inf
                if candidate is first:
                    raise
                errors[candidate] = error
            except (ModelThrottledError, ModelUnavailableError) as error:
                errors[candidate] = error
                wait = max(self.cooldown, getattr(error, "retry_after", None) or 0)
                candidate.retry_at = monotonic() + wait
                candidate.cause = _described(candidate, error)
            else:
                candidate.retry_at = -math.inf
                return
            cause = _described(candidate, errors[candidate])
        raise _all_failed(errors)

    def _next(self) -> _Candidate:
        ready = (candidate for candidate in self._candidates if candidate.retry_at <= monotonic())
        return next(ready, self._candidates[0])

    def _in_turn(self) -> Iterator[_Candidate]:
        """Each model once. Those that failed lately come last, as they may yet be back."""
        passed_over = []
        for candidate in self._candidates:
            if self._claim(candidate):
                yield candidate
            else:
                passed_over.append(candidate)
        yield from passed_over

    def _claim(self, candidate: _Candidate) -> bool:
        """After a cooldown one request finds out whether the model is back, so no others wait."""
        with self._lock:
            if (now := monotonic()) < candidate.retry_at:
                return False
            if candidate.retry_at > -math.inf:
                candidate.retry_at = now + self.cooldown
            return True

    def open(self) -> None:
        """Opens every model, so that a local one is loaded before it is needed."""
        with contextlib.ExitStack() as opened:
            for candidate in self._candidates:
                candidate.call("open")
                opened.callback(candidate.call, "close")
            opened.pop_all()

    def prepare(self, request: ModelRequest) -> None:
        """Each model reads the system prompt ahead, so that an outage does not begin with that."""
        for candidate in self._candidates[:1] if request.messages else self._candidates:
            candidate.call("prepare", candidate.suited(request))

    def forget(self, conversation: str, store: str | None) -> None:
        self._call_all("forget", conversation, store)

    def close(self) -> None:
        self._call_all("close")

    def _call_all(self, method: Literal["forget", "close"], *arguments: object) -> None:
        """Reaches every model, even if one raises."""
        with contextlib.ExitStack() as calls:
            for candidate in self._candidates:
                calls.callback(candidate.call, method, *arguments)


def _described(candidate: _Candidate, error: LooplError) -> str:
    return f"{candidate.name}: {describe(error)}"


def _all_failed(errors: dict[_Candidate, LooplError]) -> LooplError:
    """Worth a shorter window or a retry if any one of the errors is, as soon as the soonest."""
    words = "; ".join(_described(candidate, error) for candidate, error in errors.items())
    waits = [e.retry_after or 0 for e in errors.values() if isinstance(e, ModelThrottledError)]
    outage = (
        ModelThrottledError(words, min(waits) or None) if waits else ModelUnavailableError(words)
    )
    full = [c for c, error in errors.items() if isinstance(error, ContextWindowOverflowError)]
    if not full:
        return outage
    overflow = ContextWindowOverflowError(words)
    if max(c.context_length for c in errors) > max(c.context_length for c in full):
        overflow.outage = outage
    return overflow
