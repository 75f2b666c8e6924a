"""Test doubles that speak the real messages."""

from loopl_actors.testing.scripted import ScriptedModel

__all__ = ["ScriptedModel"]
