"""An agent as a tool of another."""

from collections.abc import Callable, Iterable
from typing import Any

from loopl_actors.protocol.config import AgentConfig, Budget
from loopl_actors.protocol.content import clean
from loopl_actors.protocol.tool import SubAgent, Tool
from loopl_actors.tools.decorator import by_name


def sub_agent(
    name: str,
    description: str,
    *,
    system_prompt: str = "",
    tools: Iterable[Tool | Callable[..., Any]] = (),
    model: str | None = None,
    budget: Budget | None = None,
    timeout: float | None = None,
    needs_approval: bool | Callable[[dict[str, Any], Any], Any] = False,
) -> Tool:
    """A tool that hands a task to a fresh conversation on the same supervisor.

    `model` names one of the supervisor's `models`. Without it, that of the calling run is used.
    The result is the answer or, as an error, why there was none. The sub-agent is guarded: by
    default it gets 20 iterations, and it halts at the third repeat.
    """
    schema = {
        "type": "object",
        "properties": {
            "task": {"type": "string", "description": "The whole task, with all that it needs."}
        },
        "required": ["task"],
    }
    if not isinstance(model, str | None):
        raise TypeError("model must be a name; give the agent models={name: model}")
    budget = budget or AgentConfig.guarded().budget
    agent = SubAgent(clean(system_prompt), tuple(by_name(tools).values()), budget, model)
    return Tool(name, description, schema, agent, timeout=timeout, needs_approval=needs_approval)
