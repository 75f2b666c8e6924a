"""The agent that the tests record, and then change by editing this text."""

from loopl_actors import Budget, Message, hook, hooks, sub_agent, tool


@tool(timeout=30, exclusive=True)
def restart(service: str) -> str:
    """Restart a service."""
    return "restarting..."


@tool
def errors() -> str:
    """List new errors."""
    return ""


@tool(needs_approval=True)
def wipe(disk: str) -> str:
    """Wipe a disk."""
    return "wiped"


@tool
def read_log() -> str:
    """Read the log."""
    return "password hunter2"


auditor = sub_agent(
    "auditor",
    "Audits.",
    system_prompt="Be thorough.",
    tools=[read_log],
    budget=Budget(max_iterations=5),
)


@hook(hooks.BeforeInvocationEvent)
def tidy(event):
    event.messages = [Message("user", each.text.replace("4111", "#")) for each in event.messages]


@hook(hooks.BeforeModelCallEvent)
def count(event):
    """Changes nothing."""


@hook(hooks.BeforeModelCallEvent)
def sign(event):
    event.system_prompt += " Sign as Ops."


@hook(hooks.BeforeToolCallEvent)
def guard(event):
    event.cancel_tool = event.tool_use.input.get("service") == "db"


@hook(hooks.AfterInvocationEvent)
def report(event):
    """Tells nobody."""


TOOLS = [restart, errors, wipe, auditor]
HOOKS = [tidy, count, sign, guard, report]
