"""The errors that users may catch."""

from __future__ import annotations

from typing import TYPE_CHECKING

from loopl_actors.protocol.content import clean

if TYPE_CHECKING:
    from loopl_actors.protocol.result import AgentResult


class LooplError(Exception):
    """The base of our errors. One that ended a run carries its `result`."""

    result: AgentResult | None = None


class EventLoopError(LooplError):
    """A run failed. The original error, if there was one, is the `__cause__`."""


class MaxTokensReachedError(LooplError):
    """The reply hit the output limit. It is stored, and a prompt with no text continues."""


class ContextWindowOverflowError(LooplError):
    """From a model: the request does not fit. From a run: nothing more could be trimmed."""

    # From a `FallbackModel`: the failure that keeps the request from a model with more room.
    outage: LooplError | None = None


class ModelThrottledError(LooplError):
    """The model cannot answer now. It is retried, no sooner than `retry_after` seconds."""

    def __init__(self, message: str = "the model is busy", retry_after: float | None = None):
        super().__init__(message)
        self.retry_after = retry_after


class ModelCrashedError(ModelThrottledError):
    """The worker died, fell silent or ran out of device memory. The retry gets a new one."""


class ModelUnavailableError(LooplError):
    """The model is missing, corrupt or unsupported. One line gives the cause and the remedy."""


class RequestRejectedError(ModelUnavailableError):
    """The model was reached, and will never take this request. The run is not suspended."""


class NoVisionError(RequestRejectedError):
    """The prompt has an image, and the model cannot see."""

    def __init__(self, message: str = "the model cannot see images") -> None:
        super().__init__(message)


class StoreError(LooplError):
    """The store cannot be opened, read or written."""


class ConflictError(StoreError):
    """A commit was not applied, because the conversation has another writer."""


class NoDaemonError(LooplError):
    """A connected agent has no daemon. If its command may have been carried out, this says so."""


class RefusedError(LooplError):
    """A command was not carried out, and changed nothing."""


class BusyError(RefusedError):
    """`Forget` kept these `conversations`, which have unfinished runs. The others are erased."""

    conversations: tuple[str, ...] = ()


def describe(error: BaseException) -> str:
    """An error in words, even one whose `__str__` raises or holds lone surrogates."""
    try:
        words = clean(str(error))
    except BaseException:
        words = "<exception str() failed>"
    name = "" if isinstance(error, LooplError) and words else type(error).__name__
    return ": ".join(part for part in (name, words) if part)
