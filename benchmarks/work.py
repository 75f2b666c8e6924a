"""How much multi-step work each side finishes: our own tasks, and the leaderboard's."""

import argparse
import sys
import tempfile
from pathlib import Path

import msgspec
from msgspec.structs import replace

from benchmarks import held_out, multi_turn, report, thirty_tasks
from benchmarks.measure import measure, run_host, side_plan
from benchmarks.plan import Reply, Tuning
from benchmarks.workloads import Workload, share
from model_worker.output.prose_calls import called_in


class Turn(msgspec.Struct, frozen=True):
    row: str
    prompt: str
    reply: Reply
    right: bool
    prose_call: bool


def sides(options: argparse.Namespace) -> dict[str, Tuning | None]:
    """Tuning the peer changes only its speed, so the default peer stands for both."""
    return dict(("ours", None) if s == "ours" else ("default", Tuning()) for s in options.sides)


def tasks(name: str, options: argparse.Namespace) -> str:
    settings = {"tasks": thirty_tasks.TASKS, "held-out": held_out.TASKS}[name]
    chosen = list(settings.items())[: share(len(settings), options.scale)]
    works = [Workload(some, kit=kit, max_tokens=256) for kit, some in chosen]
    results, rows = {}, []
    for side, peer in sides(options).items():
        runs = results[side] = [measure(w, options.gguf, options.threads, peer) for w in works]
        direct, chained = [], []
        for work, run in zip(works, runs, strict=True):
            for task, passed in zip(work.tasks, run.passed, strict=True):
                (chained if task.chained else direct).append(passed)
        rows.append([report.SIDES[side], *map(tally, (direct, chained, direct + chained))])
    (options.out / f"{name}.json").write_bytes(msgspec.json.encode(results))
    return report.table(["Side", "Direct", "Needing a second call", "All"], rows)


def leaderboard(options: argparse.Namespace) -> str:
    lines = []
    for side, peer in sides(options).items():
        turns = [turn for name in multi_turn.BACK_ENDS for turn in play(name, peer, options)]
        (options.out / f"leaderboard-{side}.json").write_bytes(msgspec.json.encode(turns))
        failed = {turn.row for turn in turns if not turn.right}
        lines.append(
            [
                report.SIDES[side],
                tally([turn.right for turn in turns]),
                tally([row not in failed for row in {turn.row for turn in turns}]),
                sum(turn.prose_call for turn in turns),
                sum(turn.reply.cut for turn in turns),
                f"{sum(turn.reply.seconds for turn in turns):.0f}",
            ]
        )
    header = ["Side", "Turns right", "Rows right", "Calls left as prose", "Runaway replies"]
    return report.table([*header, "Seconds"], lines)


def play(back_end: str, peer: Tuning | None, options: argparse.Namespace) -> list[Turn]:
    """One back end's rows on one side, one after another, in a new process."""
    rows = multi_turn.sample(options.split, back_end)
    rows = rows[: share(len(rows), options.scale)]
    prompts = [(row.id, prompt) for row in rows for prompt in row.prompts]
    plan = replace(side_plan(options.gguf, options.threads, peer), kit=back_end, prompts=prompts)
    with tempfile.TemporaryDirectory() as folder:
        replies = iter(run_host(plan, Path(folder)).replies)
    names, turns = [tool.name for tool in multi_turn.kit(back_end)], []
    for row in rows:
        made = [next(replies) for _ in row.prompts]
        scores = multi_turn.score(row, [reply.calls for reply in made])
        for prompt, reply, right in zip(row.prompts, made, scores, strict=True):
            turns.append(Turn(row.id, prompt, reply, right, bool(called_in(reply.answer, names))))
    print(f"{back_end}: {tally([turn.right for turn in turns])}", file=sys.stderr)
    return turns


def tally(passed: list[bool]) -> str:
    return f"{sum(passed)} of {len(passed)}"
