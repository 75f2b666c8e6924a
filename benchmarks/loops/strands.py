import json

import strands

from benchmarks.loops import arguments, echo, names


def prepare(cycles, tools=1, store=None):
    numbers = arguments(cycles)

    class Instant(strands.models.Model):
        get_config = update_config = structured_output = lambda self, *a, **k: {}

        async def stream(self, *arguments, **keywords):
            n = next(numbers)
            start = {"toolUse": {"name": "echo", "toolUseId": f"call_{n}"}} if n else {}
            delta = {"toolUse": {"input": json.dumps({"n": n})}} if n else {"text": "Done"}
            yield {"messageStart": {"role": "assistant"}}
            yield {"contentBlockStart": {"start": start}}
            yield {"contentBlockDelta": {"delta": delta}}
            yield {"contentBlockStop": {}}
            yield {"messageStop": {"stopReason": "tool_use" if n else "end_turn"}}

    offered = [strands.tool(name=name)(echo) for name in names(tools)]
    agent = strands.Agent(model=Instant(), tools=offered, callback_handler=None)
    return lambda: sum(each.success_count for each in agent("Go").metrics.tool_metrics.values())
