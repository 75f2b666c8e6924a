"""One side's whole program, from start to exit: a `Plan` on stdin, an `Outcome` on stdout.

Both sides run under this driver, and each starts its model's process itself.
"""

import asyncio
import importlib
import resource
import sys
import time
from collections import defaultdict
from contextlib import AbstractAsyncContextManager
from typing import Any

import msgspec

from benchmarks import held_out, multi_turn, texts, thirty_tasks, turns
from benchmarks.plan import Outcome, Plan, Reply, Side
from benchmarks.task_format import CONVERSATION, Call, Offer, Step

BACKGROUND_LEAD_S = 3
SETTLE_S = 4  # After a warm-up, so that neither side has any loading left to do.


def kit(plan: Plan) -> list[Offer]:
    if plan.kit == turns.KIT:
        return turns.kit()
    kits = {"none": [], "files": texts.file_tools(plan.files)} | thirty_tasks.KITS | held_out.KITS
    return kits[plan.kit] if plan.kit in kits else multi_turn.kit(plan.kit)


def recorded(tool: Offer, calls: dict[str, list[Call]]) -> Offer:
    def function(**arguments: Any) -> str:
        calls[CONVERSATION.get()].append((tool.name, arguments))
        return tool.function(**arguments)

    function.__name__, function.__doc__ = tool.name, tool.description
    return Offer(function, tool.schema)


async def drive(plan: Plan, opening: AbstractAsyncContextManager[Side], calls: dict) -> Outcome:
    steps = [*plan.prompts, *plan.background]
    states = {step.turn: turns.Turn(*step.turn).back_end() for step in steps if step.turn}
    if plan.kit == turns.KIT:  # A warm-up may call a tool too.
        states[None] = turns.Turn(*plan.prompts[0].turn).back_end()

    async def ask(step: Step, pause: float = 0, background: bool = False) -> Reply:
        CONVERSATION.set(step.conversation)
        turns.STATE.set(states.get(step.turn))
        await side.idle(pause)
        if step.history:
            side.set_history(step.conversation, step.history)
        began = time.monotonic()
        answer, cut = await side.ask(step.conversation, step.prompt, background)
        return Reply(answer, cut, calls.pop(step.conversation, []), time.monotonic() - began)

    async with opening as side, asyncio.TaskGroup() as group:
        for step in plan.warm_up:
            await ask(step)
        await side.idle(SETTLE_S if plan.warm_up else 0)
        before = side.totals() if plan.warm_up else (0, 0)
        behind = [group.create_task(ask(step, background=True)) for step in plan.background]
        await asyncio.sleep(BACKGROUND_LEAD_S if behind else 0)
        began = time.monotonic()
        if plan.at_once:
            replies = await asyncio.gather(*map(ask, plan.prompts))
        else:
            replies = [await ask(step, plan.pause) for step in plan.prompts]
        prefilled, generated = side.totals()
        for task in behind:
            task.cancel()
    return Outcome(replies, began, prefilled - before[0], generated - before[1])


def peak_bytes() -> int:
    """The peak resident size of this process plus that of the model's, which has exited."""
    unit = 1 if sys.platform == "darwin" else 1024
    both = (resource.RUSAGE_SELF, resource.RUSAGE_CHILDREN)
    return unit * sum(resource.getrusage(who).ru_maxrss for who in both)


def main() -> None:
    plan = msgspec.json.decode(sys.stdin.buffer.read(), type=Plan)
    calls: dict[str, list[Call]] = defaultdict(list)
    tools = [recorded(tool, calls) for tool in kit(plan)]
    opening = importlib.import_module(plan.module).open_side(plan, tools)
    outcome = asyncio.run(drive(plan, opening, calls))
    outcome = msgspec.structs.replace(outcome, peak_bytes=peak_bytes())
    sys.stdout.buffer.write(msgspec.json.encode(outcome))


if __name__ == "__main__":
    main()
