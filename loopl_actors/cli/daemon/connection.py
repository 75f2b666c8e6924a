"""Reaching a store's daemon, and waiting for one that is being restarted."""

import sys
import time
from collections.abc import Callable
from typing import TypeVar

from loopl_actors.agent import Agent
from loopl_actors.cli.screen import Screen
from loopl_actors.cli.terminal import TryAgainError, one_line
from loopl_actors.protocol.answers import RunInfo
from loopl_actors.protocol.commands import RunState
from loopl_actors.protocol.errors import NoDaemonError
from loopl_actors.storage.interface import UnreachableError

RETRY_EVERY_S = 0.5
# In the order in which a run passes through them, so that one that moves on is not missed.
UNFINISHED: tuple[RunState, ...] = ("queued", "running", "suspended")

T = TypeVar("T")


def with_daemon(store: str, retry: float, work: Callable[[Agent], T]) -> T:
    """Do `work` on a connected agent, and again if it raises `NoDaemonError`.

    Raises `TryAgainError` once an outage has lasted for `retry` seconds.
    """
    since = None
    while True:
        try:
            with Agent.connect(store) as agent:
                if agent.status().accepting:
                    since = None
                return work(agent)
        except (NoDaemonError, UnreachableError) as error:
            if since is None:
                since = time.monotonic()
                if retry:
                    notice = f"Waiting up to {retry:g} s for a daemon: {one_line(str(error))}"
                    Screen(sys.stderr).say(notice, "yellow")
            if not time.monotonic() - since < retry:
                raise TryAgainError(str(error)) from None
        time.sleep(RETRY_EVERY_S)


def unfinished_runs(agent: Agent, conversation: str | None = None) -> list[RunInfo]:
    """Oldest first."""
    found = (run for state in UNFINISHED for run in agent.runs(conversation, state=state))
    latest = {(run.conversation, run.run_id): run for run in found}
    return sorted(latest.values(), key=lambda run: run.created or 0)
