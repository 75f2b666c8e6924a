"""Structured logs, sent as logfmt lines to the standard library's `loopl_actors` logger."""

import contextlib
import functools
import logging
from collections.abc import MutableMapping
from typing import Any

logger = logging.getLogger("loopl_actors")
logger.addHandler(logging.NullHandler())


@functools.cache
def _wrapped() -> Any:
    """Made for the first line that is logged, since importing structlog would slow our start."""
    import structlog

    logfmt = structlog.processors.LogfmtRenderer(key_order=["event"])

    def render(_: object, method: str, fields: MutableMapping[str, Any]) -> Any:
        # As a tuple, or `logging` would ask a user's exception whether it is true, which can raise.
        error = fields.pop("exc_info", None)
        exc_info = None if error is None else (type(error), error, error.__traceback__)
        return (logfmt(logger, method, fields),), {"exc_info": exc_info}

    return structlog.wrap_logger(logger, [render], structlog.BoundLogger, dict).bind()


class _LazyLogger:
    """Each method takes an event's name and its fields, and `exc_info` for an exception."""

    def _write(self, level: int, event: str, /, **fields: Any) -> None:
        if logger.isEnabledFor(level):
            # A host that is out of files or memory cannot import, and must still carry on.
            with contextlib.suppress(ImportError, OSError, MemoryError):
                getattr(_wrapped(), logging.getLevelName(level).lower())(event, **fields)

    debug = functools.partialmethod(_write, logging.DEBUG)
    info = functools.partialmethod(_write, logging.INFO)
    warning = functools.partialmethod(_write, logging.WARNING)
    error = functools.partialmethod(_write, logging.ERROR)


log = _LazyLogger()
