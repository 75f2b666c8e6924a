"""`loopl status`."""

import sys
from collections.abc import Iterable, Iterator, Sequence

import msgspec

from loopl_actors.agent import Agent
from loopl_actors.cli.daemon.connection import unfinished_runs, with_daemon
from loopl_actors.cli.formatting import brief, call, local_time, prompt_of
from loopl_actors.cli.terminal import write
from loopl_actors.protocol.answers import RunInfo, ScheduleInfo, Status
from loopl_actors.protocol.errors import LooplError
from loopl_actors.protocol.events import ApprovalNeeded, ResultNeeded

# A longer cell pushes the rest of its own row aside, and widens no other.
WIDEST_COLUMN = 40


class Report(msgspec.Struct):
    status: Status
    runs: list[RunInfo]
    approvals: list[ApprovalNeeded]
    pending: list[ResultNeeded]
    schedules: list[ScheduleInfo]


def show_status(store: str, retry: float, json: bool) -> None:
    report = with_daemon(store, retry, _ask)
    lines = [msgspec.json.encode(report).decode()] if json else _lines(report)
    write(sys.stdout, "".join(f"{line}\n" for line in lines))
    if report.status.store_error:
        raise LooplError(f"the daemon's last commit failed: {report.status.store_error}")
    if not report.status.accepting:
        raise LooplError("the daemon is shutting down")


def _ask(agent: Agent) -> Report:
    status, runs = agent.status(), unfinished_runs(agent)
    return Report(status, runs, agent.approvals(), agent.pending(), agent.schedules())


def _lines(report: Report) -> Iterator[str]:
    status = report.status
    yield f"The daemon is up, with {status.running} running and {status.queued} queued."
    if status.dormant:
        yield f"Suspended runs and schedules that wait for Resume: {status.dormant}"
    if status.abandoned_threads:
        yield f"Abandoned threads: {status.abandoned_threads}"
    if restarts := ", ".join(f"{name} {count}" for name, count in status.restarts.items() if count):
        yield f"Restarts: {restarts}"

    parents = {run.conversation: run.parent.conversation for run in report.runs if run.parent}

    def family(name: str) -> str:
        """A sub-agent is shown after the conversations that it works for."""
        return f"{family(parents[name])} > {name.partition('/')[0]}" if name in parents else name

    yield from _table(
        ("RUN", "CONVERSATION", "STATE", "SINCE", "PROMPT"),
        (
            (r.run_id, family(r.conversation), r.state, local_time(r.created), prompt_of(r))
            for r in report.runs
        ),
    )
    # Nobody should approve a call that they have seen only the start of.
    yield from _table(
        ("TO APPROVE", "CONVERSATION", "UNTIL", "CALL"),
        (
            (a.approval_id, family(a.conversation), local_time(a.deadline), call(a.tool_use))
            for a in report.approvals
        ),
    )
    yield from _table(
        ("TO DELIVER", "CONVERSATION", "UNTIL", "CALL"),
        (
            (p.tool_use_id, family(p.conversation), local_time(p.deadline), call(p.tool_use))
            for p in report.pending
        ),
    )
    yield from _table(
        ("SCHEDULE", "CONVERSATION", "NEXT", "PROMPT"),
        ((s.schedule_id, s.conversation, _next_tick(s), brief(s.text)) for s in report.schedules),
    )


def _next_tick(schedule: ScheduleInfo) -> str:
    return "after Resume" if schedule.dormant else local_time(schedule.next_tick)


def _table(heads: Sequence[str], cells: Iterable[Sequence[str]]) -> Iterator[str]:
    """A blank line, the headings and the rows, or nothing if there are no rows."""
    if rows := list(cells):
        columns = zip(heads, *rows, strict=True)
        widths = [min(max(map(len, column)), WIDEST_COLUMN) for column in columns]
        yield ""
        for row in (heads, *rows):
            yield "  ".join(map(str.ljust, row, widths)).rstrip()
