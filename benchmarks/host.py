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

from benchmarks import held_out, multi_turn, thirty_tasks, workload_tools
from benchmarks.plan import Outcome, Plan, Reply, Side
from benchmarks.task_format import CONVERSATION, Call, Offer


def recorded(tool: Offer, calls: dict[str, list[Call]]) -> Offer:
    def function(**arguments: Any) -> str:
        calls[CONVERSATION.get()].append((tool.name, arguments))
        return tool.function(**arguments)

    function.__name__, function.__doc__ = tool.name, tool.description
    return Offer(function, tool.schema)


async def drive(plan: Plan, opening: AbstractAsyncContextManager[Side], calls: dict) -> Outcome:
    async def ask(conversation: str, prompt: str) -> Reply:
        CONVERSATION.set(conversation)
        began = time.monotonic()
        answer, cut = await side.ask(conversation, prompt)
        return Reply(answer, cut, calls.pop(conversation, []), time.monotonic() - began)

    async with opening as side:
        for step in plan.warm_up:
            await ask(*step)
        before = side.totals() if plan.warm_up else (0, 0)
        began = time.monotonic()
        if plan.at_once:
            replies = await asyncio.gather(*(ask(*step) for step in plan.prompts))
        else:
            replies = [await ask(*step) for step in plan.prompts]
        ended = time.monotonic()
        prefilled, generated = side.totals()
    return Outcome(replies, began, ended, prefilled - before[0], generated - before[1])


def peak_bytes() -> int:
    """The peak resident size of this process plus that of the model's, which has exited."""
    unit = 1 if sys.platform == "darwin" else 1024
    both = (resource.RUSAGE_SELF, resource.RUSAGE_CHILDREN)
    return unit * sum(resource.getrusage(who).ru_maxrss for who in both)


def main() -> None:
    plan = msgspec.json.decode(sys.stdin.buffer.read(), type=Plan)
    calls: dict[str, list[Call]] = defaultdict(list)
    kits = workload_tools.KITS | thirty_tasks.KITS | held_out.KITS
    kit = kits[plan.kit] if plan.kit in kits else multi_turn.kit(plan.kit)
    tools = [recorded(tool, calls) for tool in kit]
    opening = importlib.import_module(plan.module).open_side(plan, tools)
    outcome = asyncio.run(drive(plan, opening, calls))
    outcome = msgspec.structs.replace(outcome, peak_bytes=peak_bytes())
    sys.stdout.buffer.write(msgspec.json.encode(outcome))


if __name__ == "__main__":
    main()
