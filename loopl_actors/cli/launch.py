"""The agent that the options describe."""

import contextlib
import functools
import logging
import sys
from collections.abc import Callable, Iterator
from typing import Any

from msgspec.structs import replace

from loopl_actors.agent import Agent
from loopl_actors.cli import toolfile
from loopl_actors.cli.options import Options
from loopl_actors.cli.terminal import UsageError, as_usage_errors
from loopl_actors.protocol.commands import Stop
from loopl_actors.protocol.config import AgentConfig, Budget
from loopl_actors.protocol.content import printable
from loopl_actors.protocol.model import Model
from loopl_actors.protocol.tool import Tool
from loopl_actors.tools import calculator, current_time


@contextlib.contextmanager
def open_agent(
    options: Options, model: Model, config: AgentConfig
) -> Iterator[tuple[Agent, list[Tool]]]:
    """The agent and its tools. Raises `UsageError` for a bad option, or a bad file in one."""
    if options.verbose:
        logger = logging.getLogger("loopl_actors")
        logger.setLevel(logging.DEBUG)
        logger.addHandler(_Log())
    if options.max_iterations:
        config = replace(config, budget=Budget(max_iterations=options.max_iterations))
    make: Callable[..., Agent] = Agent
    if options.record:
        from loopl_actors.testing import RecordingAgent

        make = functools.partial(RecordingAgent, options.record)
    settings = {"system_prompt": options.system, "store": options.store, "config": config}
    with contextlib.ExitStack() as stack:
        with as_usage_errors():
            Stop(options.conversation)  # Never sent: making a command checks the name.
            tools, hooks = open_tools(options, stack)
            # Other people's prompts must not be run with this model and these tools.
            agent = make(model, tools=tools, hooks=hooks, private=True, **settings)
            stack.enter_context(agent)
        yield agent, tools


def open_tools(options: Options, stack: contextlib.ExitStack) -> tuple[list[Tool], list[Any]]:
    """The tools and the hooks. MCP servers run until `stack` closes."""
    tools, hooks = toolfile.load(options.tools or ())
    if options.mcp:
        from loopl_actors.tools.mcp.tools import MCPTools

        taken = [tool.name for tool in tools]
        servers = MCPTools(*options.mcp, taken=taken, needs_approval=options.ask or False)
        tools += stack.enter_context(servers)
    elif options.ask:
        raise UsageError("--ask is for --mcp; in a tools file, use @tool(needs_approval=True)")
    elif not options.tools:
        tools = [calculator, current_time]
    return tools, hooks


class _Log(logging.Handler):
    """Looks up `sys.stderr` for each line, since a spinner replaces it while it turns."""

    def emit(self, record: logging.LogRecord) -> None:
        with contextlib.suppress(OSError):
            sys.stderr.write(printable(f"{record.levelname.lower()}: {self.format(record)}\n"))
