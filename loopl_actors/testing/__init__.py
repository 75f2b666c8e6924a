"""Test doubles, and scenarios: YAML files that script a run and replay it on the real actors.

The names are imported on first use, since pytest imports this package in every project that has it.
"""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from loopl_actors.testing.clock import VirtualClock as VirtualClock
    from loopl_actors.testing.record.agent import RecordingAgent as RecordingAgent
    from loopl_actors.testing.scenario.report import Report as Report
    from loopl_actors.testing.scenario.stage import Stage as Stage, replay as replay
    from loopl_actors.testing.scenario.yaml_reader import ScenarioError as ScenarioError
    from loopl_actors.testing.scripted_model import ScriptedModel as ScriptedModel
else:
    _MODULES = {
        "RecordingAgent": "record.agent",
        "Report": "scenario.report",
        "ScenarioError": "scenario.yaml_reader",
        "ScriptedModel": "scripted_model",
        "Stage": "scenario.stage",
        "VirtualClock": "clock",
        "replay": "scenario.stage",
    }
    __all__ = list(_MODULES)

    def __getattr__(name: str) -> Any:
        if name not in _MODULES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(importlib.import_module(f"{__name__}.{_MODULES[name]}"), name)
