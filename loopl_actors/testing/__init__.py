"""Test doubles that speak the real messages, and scenarios: stories that replay on the actors.

The names are imported on first use, since pytest imports this package in every project that has it.
"""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from loopl_actors.testing.clock import VirtualClock
    from loopl_actors.testing.record.agent import RecordingAgent
    from loopl_actors.testing.scenario.report import Report
    from loopl_actors.testing.scenario.stage import Stage, replay
    from loopl_actors.testing.scenario.yaml_reader import ScenarioError
    from loopl_actors.testing.scripted_model import ScriptedModel
else:
    _HOMES = {
        "RecordingAgent": "record.agent",
        "Report": "scenario.report",
        "ScenarioError": "scenario.yaml_reader",
        "ScriptedModel": "scripted_model",
        "Stage": "scenario.stage",
        "VirtualClock": "clock",
        "replay": "scenario.stage",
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
