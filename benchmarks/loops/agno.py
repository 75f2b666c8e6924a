import json

from agno.agent import Agent
from agno.models.base import Model
from agno.models.response import ModelResponse
from agno.tools import tool

from benchmarks.loops import arguments, echo, names


def prepare(cycles, tools=1, store=None):
    numbers = arguments(cycles)

    class Instant(Model):
        ainvoke = invoke_stream = ainvoke_stream = None
        _parse_provider_response = _parse_provider_response_delta = None

        def invoke(self, *arguments, **keywords):
            if not (n := next(numbers)):
                return ModelResponse(role="assistant", content="Done")
            function = {"name": "echo", "arguments": json.dumps({"n": n})}
            call = {"id": f"call_{n}", "type": "function", "function": function}
            return ModelResponse(role="assistant", tool_calls=[call])

    offered = [tool(name=name)(echo) for name in names(tools)]
    agent = Agent(model=Instant(id="instant"), tools=offered, telemetry=False)
    return lambda: sum(not call.tool_call_error for call in agent.run("Go").tools or ())
