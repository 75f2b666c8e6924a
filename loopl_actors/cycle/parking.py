"""Packs up a run that only waits, so that it can leave memory and go on as if it never had.

What is packed is of use only to the supervisor that packed it. After a restart, the run is resumed
from its stored calls like any other.
"""

from collections.abc import Mapping
from typing import Any

import msgspec
from msgspec.structs import asdict, fields, replace

from loopl_actors.cycle.agent_spec import AgentSpec, config_for
from loopl_actors.cycle.effects import StartTimer
from loopl_actors.cycle.inputs import ApprovalExpired, OutOfTime, ResultOverdue
from loopl_actors.cycle.linked_list import linked
from loopl_actors.cycle.state import Conversation, Phase, Run, State
from loopl_actors.protocol.records import Call, Stage, Wait
from loopl_actors.protocol.tool import Tool

# The fields of a `Run` that `unpack` rebuilds, and those that mean nothing while its calls wait.
REBUILT = {"config", "added", "selected"}
UNUSED = {"request", "allowed", "partial", "response", "error"}
UNUSED |= {"reduced", "searched", "output", "cause"}
_RUN_FIELDS = {f.name: f.type for f in fields(Run) if f.name not in REBUILT | UNUSED}
_PackedRun: Any = msgspec.defstruct("_PackedRun", list(_RUN_FIELDS.items()))


class _Packed(msgspec.Struct):
    """The run's `origin` lacks its first `shared` messages, which the window still starts with."""

    run: _PackedRun
    shared: int
    nonce: str
    serial: int
    calls: list[Call]
    selected: list[int]
    steering: set[str]
    closing: set[str]


def can_pack(conversation: Conversation) -> bool:
    run = conversation.run
    return bool(run and run.phase is Phase.RUNNING_TOOLS and not run.progress.ending)


def timers(conversation: Conversation) -> list[tuple[Wait, StartTimer]]:
    """What the run waits for, apart from sub-agents, and the timer that ends each wait."""
    run, found = conversation.run, []
    assert run is not None

    def add(wait: Wait, job: str | None, reply: Any) -> None:
        found.append((wait, StartTimer(job or "", run.spec, wait.deadline, reply)))

    if run.timer and (limit := run.config.budget.max_wall_time):
        add(Wait(run.timer, conversation.id, "time limit", run.began + limit), run.timer, OutOfTime)
    for call in conversation.calls:
        if call.stage is Stage.ASKING and (asked := call.approval):
            wait = Wait(asked.approval_id, conversation.id, "approval", asked.deadline)
            add(wait, call.job, ApprovalExpired)
        elif call.stage is Stage.DEFERRED and (needed := call.deferral):
            wait = Wait(call.use.id, conversation.id, "result", needed.deadline)
            add(wait, call.job, ResultOverdue)
    return found


def substitutes(run: Run, calls: list[Call]) -> dict[int, Tool | None]:
    """The tools that hooks chose instead of those that the calls name. They cannot be packed."""
    named = [run.config.tools.get(call.use.name) for call in calls]
    return {index: tool for index, tool in run.selected.items() if tool is not named[index]}


def pack(conversation: Conversation) -> str:
    """All that the conversation's snapshot lacks."""
    run, queue = conversation.run, conversation.queue
    assert run is not None
    window, pinned = run.origin
    shared = len(window) if window == conversation.window[: len(window)] else 0
    run = replace(run, origin=(window[shared:], pinned))
    packed = _Packed(
        _PackedRun(*(getattr(run, name) for name in _RUN_FIELDS)),
        shared,
        conversation.nonce,
        conversation.serial,
        conversation.calls,
        list(run.selected),
        {each.spec.run_id for each in queue if each.steers},
        {each.spec.run_id for each in queue if each.closing},
    )
    return msgspec.json.encode(packed).decode()


def unpack(
    restored: Conversation, text: str, agent: AgentSpec, chosen: Mapping[int, Tool | None]
) -> Conversation:
    """The conversation as it was packed. `agent` is as the run found it when it started."""
    packed = msgspec.json.decode(text, type=_Packed)
    run = Run(config=config_for(agent, packed.run.spec), **asdict(packed.run))
    run.origin = (restored.window[: packed.shared] + run.origin[0], run.origin[1])
    named = {index: run.config.tools.get(packed.calls[index].use.name) for index in packed.selected}
    run.selected, run.added = {**named, **chosen}, linked(restored.added)
    queue = tuple(
        replace(each, steers=run_id in packed.steering, closing=run_id in packed.closing)
        for each in restored.queue
        if (run_id := each.spec.run_id) != run.spec.run_id
    )
    return replace(
        restored,
        nonce=packed.nonce,
        serial=packed.serial,
        state=State.RUNNING_TOOLS,
        calls=packed.calls,
        run=run,
        queue=queue,
        dormant=False,
        added=(),
    )
