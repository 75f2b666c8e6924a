"""What a supervisor can be told. A malformed command raises where it is made."""

import functools
import hashlib
from collections.abc import Sequence
from datetime import datetime, timedelta
from typing import Any, Literal, Protocol, get_args, get_type_hints
from zoneinfo import ZoneInfo

import msgspec
from msgspec.structs import force_setattr

from loopl_actors.protocol.config import RunOptions, require_positive
from loopl_actors.protocol.content import Message, checked, clean, new_id
from loopl_actors.protocol.hooks import Hook
from loopl_actors.protocol.image import Image
from loopl_actors.protocol.model import Priority
from loopl_actors.protocol.times import Cursor, seconds
from loopl_actors.protocol.timing import Missed, Timing, interval, plain_cron, zone_name
from loopl_actors.protocol.tool import Tool

MAX_NAME_CHARS = 1000
# A tick's `run_id` is a name too, and adds a time to its schedule's id.
MAX_SCHEDULE_ID_CHARS = 900


class Recipient(Protocol):
    """An `ActorRef`, or anything else whose `tell` never blocks."""

    def tell(self, message: Any) -> None: ...


class Command(msgspec.Struct, frozen=True):
    def __post_init__(self) -> None:
        for field in ("conversation", "run_id", "schedule_id", "approval_id", "tool_use_id", "by"):
            name = getattr(self, field, None)
            if not _is_name(name) and (name is not None or field in _required(type(self))):
                raise ValueError(
                    f"{field} must be text of 1 to {MAX_NAME_CHARS} printable characters, "
                    f"not {name!r:.60}"
                )
            if name is not None:
                force_setattr(self, field, str.__str__(name))  # A subclass could not be stored.
        reply_to = getattr(self, "reply_to", None)
        wanted = reply_to is not None or "reply_to" in _required(type(self))
        if wanted and not hasattr(reply_to, "tell"):
            raise TypeError(f"reply_to must be an ActorRef, not {type(reply_to).__name__}")

    def _check(self, **kinds: Any) -> None:
        for name, kind in kinds.items():
            label = f"{type(self).__name__}.{name}"
            force_setattr(self, name, checked(getattr(self, name), kind, label))


@functools.cache
def _required(kind: type[Command]) -> set[str]:
    """The fields that may not be `None`."""
    return {field.name for field in msgspec.structs.fields(kind) if field.default is not None}


def _is_name(name: object) -> bool:
    return isinstance(name, str) and 0 < len(name) <= MAX_NAME_CHARS and name.isprintable()


def scope_name(scope: object) -> str:
    """A scope of notes as it is stored. A whole number is the same scope as its digits."""
    name = str(scope) if type(scope) is int else scope
    if not (isinstance(name, str) and _is_name(name)):
        raise ValueError(
            f"a scope must be a whole number or text of 1 to {MAX_NAME_CHARS} printable "
            f"characters, not {scope!r:.60}"
        )
    return str.__str__(name)


IfBusy = Literal["queue", "reject", "replace", "steer"]
_OPTION_TYPES = get_type_hints(RunOptions)


class Prompt(Command, RunOptions, frozen=True):
    """Start a run; with no `text`, continue the conversation. Events go to `reply_to`.

    `output` is a type or a JSON Schema for `result.output`. `RunOptions` has more keywords.
    """

    text: str | None = None
    conversation: str = "default"
    reply_to: Recipient | None = None
    run_id: str = msgspec.field(default_factory=new_id)
    if_busy: IfBusy = "queue"
    output: Any = None

    def __post_init__(self) -> None:
        super().__post_init__()
        _check_prompt(self)


class _ScheduleOptions(RunOptions, frozen=True, kw_only=True):
    priority: Priority = "background"


class Schedule(Command, _ScheduleOptions, frozen=True):
    """Send a prompt `at` a time, `every` so many seconds, or by `cron`. Answer: `Schedules`.

    It replaces the schedule that has its id, which by default comes from its text, images,
    conversation, context and timing. `missed` is whether missed ticks run `"once"` or are skipped.
    The other keywords are those of `Prompt`. The ticks' events go to subscribers.
    """

    text: str
    conversation: str = "default"
    reply_to: Recipient | None = None
    schedule_id: str = ""
    at: datetime | float | None = None
    every: timedelta | float | None = None
    cron: str | None = None
    timezone: str | ZoneInfo | None = None
    missed: Missed = "once"
    if_busy: IfBusy = "queue"
    output: Any = None

    def __post_init__(self) -> None:
        _check_prompt(self)
        if not (self.text and self.text.strip()):
            raise ValueError("a schedule needs the text of its prompt; write one")
        self._check(missed=Missed)
        self._check_timing()
        if self.schedule_id in (None, ""):
            what = [self.text, self.conversation, self.context, self.timing, self.images]
            data = msgspec.json.encode(what, order="sorted", enc_hook=str)
            force_setattr(self, "schedule_id", hashlib.sha256(data).hexdigest()[:16])
        super().__post_init__()
        if len(self.schedule_id) > MAX_SCHEDULE_ID_CHARS:
            raise ValueError(f"schedule_id is over {MAX_SCHEDULE_ID_CHARS} characters; shorten it")

    def _check_timing(self) -> None:
        """Leaves the times as seconds, and the zone as its name."""
        if len([each for each in (self.at, self.every, self.cron) if each is not None]) != 1:
            raise ValueError("a schedule has one timing; give one of at, every and cron")
        if self.cron is not None:
            force_setattr(self, "cron", plain_cron(self.cron))
            force_setattr(self, "timezone", zone_name(self.timezone))
        elif self.timezone is not None:
            raise ValueError("timezone is for cron; leave it out, and give a datetime its tzinfo")
        elif self.at is not None:
            force_setattr(self, "at", seconds(self.at, "at"))
        else:
            force_setattr(self, "every", interval(self.every))

    @property
    def timing(self) -> Timing:
        return Timing(*(getattr(self, name) for name in Timing.__struct_fields__))


def _check_prompt(command: Prompt | Schedule) -> None:
    for name in ("text", "system_prompt"):
        if (text := getattr(command, name)) is not None:
            force_setattr(command, name, clean(text))
    listed = isinstance(images := command.images, list | tuple)
    if images is not None and not (listed and all(type(each) is Image for each in images)):
        raise TypeError("images must be a list of Image, such as [Image.open(path)]")
    if command.images and command.text is None:
        raise ValueError("a prompt with images needs a text, such as a question about them")
    if not isinstance(command.model, str | None):
        raise TypeError("model must be a name; give the agent models={name: model}")
    command._check(if_busy=IfBusy, **_OPTION_TYPES)


class Unschedule(Command, frozen=True):
    """Remove a schedule, but not its runs. Answer: `Schedules`, empty if there is none."""

    schedule_id: str
    reply_to: Recipient | None = None


class GetSchedules(Command, frozen=True):
    """The schedules of one conversation or of all, the next one first. Answer: `Schedules`."""

    conversation: str | None = None
    reply_to: Recipient | None = None


class Stop(Command, frozen=True):
    """Cancel one run or, with no `run_id`, the current run and the queue."""

    conversation: str = "default"
    run_id: str | None = None


class Decide(Command, frozen=True):
    """Allow a call, or deny it with a `reason` that the model reads. Answer: `Decided`.

    `by` says who decided. `arguments` replace all of the call's own, and are checked again.
    """

    approval_id: str
    allow: bool
    reason: str = ""
    reply_to: Recipient | None = None
    by: str | None = None
    arguments: dict[str, Any] | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        self._check(allow=bool, reason=str, arguments=dict[str, Any] | None)
        if self.arguments is not None and not self.allow:
            raise ValueError("a denied call does not run, so it takes no arguments; give a reason")


class Deliver(Command, frozen=True):
    """Give a deferred call its `result`, which is what a tool may return. Answer: `Delivered`."""

    tool_use_id: str
    result: Any
    error: bool = False
    reply_to: Recipient | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        self._check(error=bool)


class Resume(Command, frozen=True):
    """Pick up suspended runs. `reply_to` gets `Runs`, then the events of each."""

    conversation: str | None = None
    reply_to: Recipient | None = None


class Shutdown(Command, frozen=True):
    """Refuse new prompts, wait up to `drain` seconds, and suspend the rest. Answer: `Done`."""

    drain: float = 0
    reply_to: Recipient | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.drain != 0:
            require_positive(self, "drain", needed=True)


class Subscribe(Command, frozen=True):
    """Send `reply_to` the events of one conversation or of all; deltas and states on request."""

    reply_to: Recipient
    conversation: str | None = None
    deltas: bool = False
    states: bool = False


class Unsubscribe(Command, frozen=True):
    reply_to: Recipient


class AddHook(Command, frozen=True):
    """Register a `@hook` for the runs that start from now on."""

    hook: Hook


class AddTool(Command, frozen=True):
    """Give the agent another tool, from each run's next model call on. Answer: `Done`."""

    tool: Tool
    reply_to: Recipient | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        if not isinstance(self.tool, Tool):
            raise TypeError(f"AddTool takes a Tool, not {self.tool!r:.60}; wrap it with tool(...)")


class RemoveTool(Command, frozen=True):
    """Take a tool away, from each run's next model call on. Answer: `Done`."""

    name: str
    reply_to: Recipient | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        self._check(name=str)


class GetMessages(Command, frozen=True):
    """The window or, with `history`, everything. Answer: `Messages`."""

    conversation: str = "default"
    reply_to: Recipient | None = None
    history: bool = False


class GetState(Command, frozen=True):
    """What a conversation's tools keep in `ToolContext.state`. Answer: `ToolState`."""

    conversation: str = "default"
    reply_to: Recipient | None = None


class GetImage(Command, frozen=True):
    """The stored image with this `id`, with its `data`. Answer: `Image`."""

    id: str
    reply_to: Recipient | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        self._check(id=str)


class ReplaceMessages(Command, frozen=True):
    """Set the window of an idle conversation. The history loses nothing. Answer: `Done`."""

    conversation: str
    messages: Sequence[Message]
    reply_to: Recipient | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        self._check(messages=tuple[Message, ...])


RunState = Literal["queued", "running", "suspended", "finished"]


class GetRuns(Command, frozen=True):
    """The runs that match, or the newest `limit` of them, oldest first. Answer: `Runs`.

    They were accepted at `since` or later, and before `until`. For the next page, `before` is the
    `cursor` of this page's first run.
    """

    conversation: str | None = None
    reply_to: Recipient | None = None
    run_id: str | None = None
    limit: int | None = None
    state: RunState | None = None
    since: datetime | float | None = None
    until: datetime | float | None = None
    before: str | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        require_positive(self, "limit", whole=True)
        if self.state not in (None, *(states := get_args(RunState))):
            raise ValueError(f"GetRuns.state must be one of {states}, not {self.state!r:.60}")
        for name in ("since", "until"):
            if (moment := getattr(self, name)) is not None:
                force_setattr(self, name, seconds(moment, name))
        if self.before is not None:
            Cursor.parse(self.before)


class GetApprovals(Command, frozen=True):
    """The calls that wait for a decision, suspended ones too. Answer: `Approvals`."""

    reply_to: Recipient | None = None


class GetPending(Command, frozen=True):
    """The calls that wait for a `Deliver`, in one family or in all. Answer: `Pending`."""

    conversation: str | None = None
    reply_to: Recipient | None = None


class GetDecisions(Command, frozen=True):
    """The decisions in one family, on one approval, or all, oldest first. Answer: `Decisions`."""

    conversation: str | None = None
    reply_to: Recipient | None = None
    approval_id: str | None = None


class ListConversations(Command, frozen=True):
    """Those unchanged for `idle_for` seconds or more, longest first. Answer: `Conversations`."""

    idle_for: float = 0
    reply_to: Recipient | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        self._check(idle_for=float)


class Forget(Command, frozen=True):
    """Erase a conversation and any `more`, with their sub-agents'. Answer: `Done`.

    Those with an unfinished run in their family are kept, and then the answer is `Refused`.
    """

    conversation: str
    reply_to: Recipient | None = None
    more: Sequence[str] = ()

    def __post_init__(self) -> None:
        super().__post_init__()
        self._check(more=tuple[str, ...])


class ForgetNotes(Command, frozen=True):
    """Erase all that `memory` keeps for a scope. Answer: `Done`."""

    scope: str | int
    reply_to: Recipient | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        force_setattr(self, "scope", scope_name(self.scope))


class GetStatus(Command, frozen=True):
    """Answer: `Status`, without waiting for the store."""

    reply_to: Recipient | None = None
