"""Making tools, and the built-in ones."""

from loopl_actors.tools.builtin import calculator, current_time
from loopl_actors.tools.decorator import tool
from loopl_actors.tools.memory import memory
from loopl_actors.tools.recall import recall
from loopl_actors.tools.sub_agent import sub_agent

__all__ = ["calculator", "current_time", "memory", "recall", "sub_agent", "tool"]
