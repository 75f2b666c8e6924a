"""`loopl run`."""

import asyncio
import sys
from pathlib import Path
from typing import IO

from loopl_actors.agent import Agent
from loopl_actors.cli import suspended
from loopl_actors.cli.follow import Follower
from loopl_actors.cli.inputs import read_prompt
from loopl_actors.cli.launch import open_agent
from loopl_actors.cli.models import choose_model
from loopl_actors.cli.options import IfSuspended, Options
from loopl_actors.cli.screen import Screen
from loopl_actors.cli.terminal import (
    FAILED,
    HALTED,
    INTERRUPTED,
    UsageError,
    claim_stdout,
    print_error,
)
from loopl_actors.cli.views import AnswerView, JsonView
from loopl_actors.protocol.config import AgentConfig
from loopl_actors.protocol.image import Image
from loopl_actors.protocol.result import AgentResult
from loopl_actors.storage import locate


def answer(options: Options, prompt: str | None, files: list[Path], json: bool) -> int:
    """Run one prompt, and return the exit status."""
    if prompt is None and not _may_exist(options.store):
        raise UsageError("give a prompt, - to read one from stdin, or a --store file that exists")
    prompt, images = read_prompt(prompt, files)
    model, config = choose_model(options), AgentConfig.guarded()
    with claim_stdout() as out, open_agent(options, model, config) as (agent, _):
        try:
            result = asyncio.run(
                _run(agent, options, prompt, images, JsonView if json else AnswerView, out)
            )
        except EOFError:
            return INTERRUPTED
        if result.outcome == "answered":
            return 0
        print_error(result.summary)
    if result.reason == "cancelled":
        return INTERRUPTED
    return HALTED if result.outcome == "halted" else FAILED


def _may_exist(store: str | None) -> bool:
    if store is None:
        return False
    return not isinstance(place := locate(store), Path) or place.exists()


async def _run(
    agent: Agent,
    options: Options,
    prompt: str | None,
    images: list[Image],
    view: type[JsonView | AnswerView],
    out: IO[str],
) -> AgentResult:
    screen, name = Screen(sys.stderr), options.conversation
    if suspended.show_runs(agent, name, screen):
        # To continue a conversation is to resume its runs.
        continues = prompt is None and options.suspended is IfSuspended.ASK
        choice = (
            IfSuspended.RESUME if continues else await suspended.choose(screen, options.suspended)
        )
        if choice is IfSuspended.DISCARD:
            agent.stop(name)
        else:
            # Answers of resumed runs go to stderr, so that stdout has only the new prompt's.
            aside = prompt is not None and view is AnswerView
            follower = Follower(agent, name, view(screen, sys.stderr if aside else out))
            result = await follower.resume()
            if prompt is None or follower.stopped or not result.final:
                return result
    return await Follower(agent, name, view(screen, out)).follow(prompt, images)
