"""A model that stands for several, and uses the first of them that works."""

import contextlib
import math
import threading
from collections.abc import AsyncGenerator, Iterator
from time import monotonic
from typing import Literal

from loopl_actors.models.adapter import ModelAdapter, events_of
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


class _Choice(ModelAdapter):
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
        self._choices = [_Choice(model) for model in models]
        self._lock = threading.Lock()

    @property
    def name(self) -> str:
        """The first model's. An event names any other that is asked."""
        return self._choices[0].name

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
        return self._next() is self._choices[0] and self._choices[0].takes_hints

    @property
    def vision(self) -> bool:  # type: ignore[override]
        """The first model's. A later one that cannot see is not asked about a prompt's image."""
        return self._choices[0].vision

    async def stream(self, request: ModelRequest) -> AsyncGenerator[ModelEvent, None]:
        first, errors = self._choices[0], dict[_Choice, LooplError]()
        cause = ""
        for choice in self._in_turn():
            if errors or choice is not first:
                yield Fallback(choice.name, cause or first.cause)
            try:
                reply = events_of(choice.model, choice.suited(request))
                async with contextlib.aclosing(reply) as events:
                    async for event in events:
                        yield event
            except (ContextWindowOverflowError, RequestRejectedError) as error:
                # A wrong setting must not send every request elsewhere. But what a later model
                # refuses, another may take, or the first once it is back.
                choice.retry_at = -math.inf
                if choice is first:
                    raise
                errors[choice] = error
            except (ModelThrottledError, ModelUnavailableError) as error:
                errors[choice] = error
                wait = max(self.cooldown, getattr(error, "retry_after", None) or 0)
                choice.retry_at, choice.cause = monotonic() + wait, _said(choice, error)
            else:
                choice.retry_at = -math.inf
                return
            cause = _said(choice, errors[choice])
        raise _all_failed(errors)

    def _next(self) -> _Choice:
        ready = (choice for choice in self._choices if choice.retry_at <= monotonic())
        return next(ready, self._choices[0])

    def _in_turn(self) -> Iterator[_Choice]:
        """Each model once. Those that failed lately come last, as they may yet be back."""
        passed_over = []
        for choice in self._choices:
            if self._claim(choice):
                yield choice
            else:
                passed_over.append(choice)
        yield from passed_over

    def _claim(self, choice: _Choice) -> bool:
        """After a cooldown one request finds out whether the model is back, so no others wait."""
        with self._lock:
            if (now := monotonic()) < choice.retry_at:
                return False
            if choice.retry_at > -math.inf:
                choice.retry_at = now + self.cooldown
            return True

    def open(self) -> None:
        """Opens every model, so that a local one is loaded before it is needed."""
        with contextlib.ExitStack() as opened:
            for choice in self._choices:
                choice.call("open")
                opened.callback(choice.call, "close")
            opened.pop_all()

    def prepare(self, request: ModelRequest) -> None:
        """Each model reads the system prompt ahead, so that an outage does not begin with that."""
        for choice in self._choices[:1] if request.messages else self._choices:
            choice.call("prepare", choice.suited(request))

    def forget(self, conversation: str, store: str | None) -> None:
        self._call_all("forget", conversation, store)

    def close(self) -> None:
        self._call_all("close")

    def _call_all(self, method: Literal["forget", "close"], *arguments: object) -> None:
        """Reaches every model, even if one raises."""
        with contextlib.ExitStack() as calls:
            for choice in self._choices:
                calls.callback(choice.call, method, *arguments)


def _said(choice: _Choice, error: LooplError) -> str:
    return f"{choice.name}: {describe(error)}"


def _all_failed(errors: dict[_Choice, LooplError]) -> LooplError:
    """Worth a shorter window or a retry if any one of the errors is, as soon as the soonest."""
    words = "; ".join(_said(choice, error) for choice, error in errors.items())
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
