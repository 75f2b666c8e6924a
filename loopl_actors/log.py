"""Structured logs, sent to the standard library's `loopl_actors` logger."""

import logging
from typing import Any

import structlog

_logger = logging.getLogger("loopl_actors")
_logger.addHandler(logging.NullHandler())

_logfmt = structlog.processors.LogfmtRenderer(key_order=["event"])


def _render(logger: Any, method: str, fields: Any) -> Any:
    """One logfmt line, with any traceback left to the host's handlers."""
    exc_info = fields.pop("exc_info", None)
    return (_logfmt(logger, method, fields),), {"exc_info": exc_info}


log: structlog.stdlib.BoundLogger = structlog.wrap_logger(
    _logger,
    wrapper_class=structlog.stdlib.BoundLogger,
    processors=[
        structlog.stdlib.filter_by_level,
        _render,
    ],
)
