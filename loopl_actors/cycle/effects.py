"""What `step` asks for, besides events to deliver.

Effects are performed in order, and none before the `Commit` ahead of it is durable. Only `Cancel`
need not wait. So nothing is announced or started that the store does not know of.
"""

from collections.abc import Mapping
from typing import Any

import msgspec

from loopl_actors.cycle.inputs import Reply
from loopl_actors.protocol.commands import Command
from loopl_actors.protocol.config import Window
from loopl_actors.protocol.content import Message, ToolSpec, ToolUse
from loopl_actors.protocol.events import Event, RunRef
from loopl_actors.protocol.hooks import Hook, HookEvent
from loopl_actors.protocol.model import DEFAULT_MODEL, ModelRequest
from loopl_actors.protocol.records import RunSpec, Write
from loopl_actors.protocol.search import IndexHistory
from loopl_actors.protocol.tool import Tool


class Commit(msgspec.Struct, frozen=True):
    writes: tuple[Write, ...]


class Start(msgspec.Struct, frozen=True):
    """Start a job for the run `spec`. Its replies carry the id `job`."""

    job: str
    spec: RunSpec


class CallModel(Start, frozen=True):
    """`images` are the ids of those in the request whose bytes have to be read from the store."""

    request: ModelRequest
    images: tuple[str, ...] = ()


class ChooseTools(Start, frozen=True):
    """Narrow a request's tools to those named in `always`, the `finder` and the best matches."""

    request: ModelRequest
    finder: ToolSpec
    always: set[str]
    context_length: int


class ReduceContext(Start, frozen=True):
    """Call the conversation manager. Its model calls pass `hooks`, and may use `tokens_left`."""

    window: Window
    hooks: Mapping[type[HookEvent], tuple[Hook, ...]]
    tokens_left: int | None


class CheckOutput(Start, frozen=True):
    text: str


class RunHooks(Start, frozen=True):
    hooks: tuple[Hook, ...]
    event: HookEvent
    tools: Mapping[str, Tool]
    skip_if_stopping: bool = False


class RunTool(Start, frozen=True):
    tool: Tool
    use: ToolUse
    index: int
    state: Mapping[str, Any] = {}


class FindMatches(Start, frozen=True):
    """Ask the tools that make offers what they find for a prompt, beyond what the window has."""

    tools: tuple[Tool, ...]
    prompt: str
    window: tuple[Message, ...]


class Delegate(Start, frozen=True):
    """Run `child` in another conversation, or attach to it if it has been accepted before.

    It is stopped at `deadline`, which is `timeout_s` after it first began.
    """

    use: ToolUse
    conversation: str
    child: RunSpec
    timeout_s: float | None
    deadline: float


class StopChild(Start, frozen=True):
    """Stop a sub-agent's run, whatever state it is in, and reply when it has ended."""

    child: RunRef


class StartTimer(Start, frozen=True):
    """Send a `reply` at `deadline`, in seconds since the epoch."""

    deadline: float
    reply: type[Reply]


class Cancel(msgspec.Struct, frozen=True):
    job: str


class Prepare(msgspec.Struct, frozen=True):
    """Tell a model how the next request will start. `images` is as in `CallModel`."""

    request: ModelRequest
    images: tuple[str, ...] = ()
    model: str = DEFAULT_MODEL


class Answer(msgspec.Struct, frozen=True):
    command: Command
    answer: Any


class Dropped(msgspec.Struct, frozen=True):
    message: Any
    reason: str


Effect = Commit | Start | Cancel | Prepare | IndexHistory | Answer | Dropped | Event
