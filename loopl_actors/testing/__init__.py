"""Test doubles that speak the real messages, and scenarios: stories that replay on the actors.

The names are imported on first use, since pytest imports this package in every project that has it.
"""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from loopl_actors.testing.clock import VirtualClock
    from loopl_actors.testing.reading import ScenarioError
    from loopl_actors.testing.recording import RecordingAgent
    from loopl_actors.testing.report import Report
    from loopl_actors.testing.scripted import ScriptedModel
    from loopl_actors.testing.stage import Stage, replay
else:
    _HOMES = {
        "RecordingAgent": "recording",
        "Report": "report",
        "ScenarioError": "reading",
        "ScriptedModel": "scripted",
        "Stage": "stage",
        "VirtualClock": "clock",
        "replay": "stage",
    }

    def __getattr__(name: str) -> Any:
        if name not in _HOMES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)


__all__ = [
    "RecordingAgent",
    "Report",
    "ScenarioError",
    "ScriptedModel",
    "Stage",
    "VirtualClock",
    "replay",
]
