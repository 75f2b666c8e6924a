"""A tool-calling agent loop for long-running daemons.

The names are imported on first use, so that the worker and the command line start quickly.
"""

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from loopl_actors.api import *  # noqa: F403
else:

    def __getattr__(name: str) -> Any:
        import importlib.util

        # `from loopl_actors import events` asks here first, also from within `api`.
        if name.isidentifier() and importlib.util.find_spec(f"{__name__}.{name}"):
            return importlib.import_module(f"{__name__}.{name}")
        api = vars(importlib.import_module(f"{__name__}.api"))
        if name == "__all__":
            return [each for each in api if not each.startswith("_")]
        if name in api:
            return api[name]
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")

    def __dir__() -> list[str]:
        return list(__getattr__("__all__"))
