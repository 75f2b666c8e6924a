"""`loopl run`."""

import asyncio
import sys
from pathlib import Path
from typing import IO

from loopl_actors.agent import Agent
from loopl_actors.cli import suspended
from loopl_actors.cli.follow import Follower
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


def answer(options: Options, prompt: str | None, files: list[Path], json: bool) -> int:
    """Run one prompt, and return the exit status."""
    config = AgentConfig.guarded()
    if prompt == "-":
        prompt = _read_stdin(config.limits.max_prompt_chars)
    if prompt is None and not (options.store and options.store.expanduser().exists()):
        raise UsageError("give a prompt, - to read one from stdin, or a --store file that exists")
    if prompt is not None and not prompt.strip():
        raise UsageError("the prompt is blank; write one, or leave it out to continue")
    if files and prompt is None:
        raise UsageError("--image needs a prompt, such as a question about it")
    try:
        images = [Image.open(file) for file in files]
    except (OSError, ValueError) as error:
        raise UsageError(f"cannot use an image: {error}") from None
    model = choose_model(options)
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


def _read_stdin(limit: int) -> str:
    try:
        with open(0, encoding="utf-8-sig", closefd=False) as stdin:
            text = stdin.read(limit + 1)
    except UnicodeDecodeError:
        raise UsageError("stdin is not UTF-8 text; convert it first") from None
    if len(text) > limit:
        raise UsageError(f"stdin has more than {limit:,} characters; shorten the prompt")
    return text.rstrip("\n")
