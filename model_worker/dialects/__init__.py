"""The formats in which model families write calls and reasoning."""

from model_worker.dialects.dialect import Dialect

__all__ = ["Dialect"]
