"""`loopl run`."""

import asyncio
import sys

from loopl_actors.cli.follow import Follower
from loopl_actors.cli.launch import open_agent
from loopl_actors.cli.models import check_reasoning, choose_model
from loopl_actors.cli.options import Options
from loopl_actors.cli.screen import Screen
from loopl_actors.cli.terminal import (
    FAILED,
    HALTED,
    INTERRUPTED,
    UsageError,
    claim_stdout,
    complain,
)
from loopl_actors.cli.views import AnswerView, JsonView
from loopl_actors.protocol.config import AgentConfig


def answer(options: Options, prompt: str | None, json: bool) -> int:
    """Returns the exit status."""
    config = AgentConfig.guarded()
    if prompt == "-":
        prompt = _read_stdin(config.limits.max_prompt_chars)
    if prompt is None and not (options.store and options.store.expanduser().exists()):
        raise UsageError("give a prompt, - to read one from stdin, or a --store file that exists")
    if prompt is not None and not prompt.strip():
        raise UsageError("the prompt is blank; write one, or leave it out to continue")
    model = choose_model(options)
    check_reasoning(model)
    with claim_stdout() as out, open_agent(options, model, config) as agent:
        view = (JsonView if json else AnswerView)(Screen(sys.stderr), out)
        follower = Follower(agent, options.conversation, view)
        result = asyncio.run(follower.follow(prompt))
        if result.outcome == "answered":
            return 0
        complain(result.summary)
    if follower.stopped:
        return INTERRUPTED
    return HALTED if result.outcome == "halted" else FAILED


def _read_stdin(limit: int) -> str:
    try:
        with open(0, encoding="utf-8-sig", closefd=False) as stdin:
            text = stdin.read(limit + 1)
    except UnicodeDecodeError:
        raise UsageError("stdin is not UTF-8 text; convert it first") from None
    if len(text) > limit:
        raise UsageError(f"stdin has more than {limit:,} characters; shorten the prompt")
    return text.rstrip("\n")
