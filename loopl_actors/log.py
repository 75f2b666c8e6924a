"""Structured logs, sent to the standard library's `loopl_actors` logger."""

import logging
from dataclasses import dataclass
from functools import partialmethod
from typing import Any

logger = logging.getLogger("loopl_actors")
logger.addHandler(logging.NullHandler())


@dataclass
class _Line:
    """Logfmt, once a handler asks for it: importing structlog would add half to our start-up."""

    fields: dict[str, Any]

    def __str__(self) -> str:
        from structlog.processors import LogfmtRenderer

        return LogfmtRenderer()(logger, "", self.fields)


def _traceback(exc_info: BaseException | bool) -> Any:
    """The standard library would ask an exception whether it is true, which can raise."""
    if isinstance(exc_info, BaseException):
        return type(exc_info), exc_info, exc_info.__traceback__
    return exc_info or None


class _Log:
    def _write(
        self, level: int, event: str, /, exc_info: BaseException | bool = False, **fields: Any
    ) -> None:
        logger.log(level, _Line({"event": event, **fields}), exc_info=_traceback(exc_info))

    debug = partialmethod(_write, logging.DEBUG)
    info = partialmethod(_write, logging.INFO)
    warning = partialmethod(_write, logging.WARNING)
    error = partialmethod(_write, logging.ERROR)
    exception = partialmethod(_write, logging.ERROR, exc_info=True)


log = _Log()
