"""The formats in which model families write calls and reasoning."""

from loopl_actors.protocol.errors import ModelUnavailableError
from model_worker.dialects.dialect import Dialect
from model_worker.dialects.families import DIALECTS

__all__ = ["Dialect", "detect", "named"]


def detect(template: str) -> Dialect:
    """The dialect that a chat template speaks; `generic` if it is none that we know."""
    text = template.replace('\\"', '"')
    return next(dialect for dialect in DIALECTS if all(sign in text for sign in dialect.signs))


def named(name: str) -> Dialect:
    for dialect in DIALECTS:
        if dialect.name == name.strip().lower():
            return dialect
    names = ", ".join(sorted(dialect.name for dialect in DIALECTS))
    raise ModelUnavailableError(f"unknown dialect {name!r}; choose one of {names}")
