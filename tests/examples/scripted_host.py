"""Runs an example with a scripted default model: `scripted_host.py EXAMPLE [ARGUMENT...]`.

A prompt is a JSON list of `[tool, arguments]`. The model makes those calls one by one, and then
answers with their results as JSON. Any other prompt is echoed. What happens is noted on stdout.
"""

import json
import os
import runpy
import sys
import threading

import pykka

import loopl_actors
from loopl_actors import GetStatus, Supervisor, ToolContext, ToolUse, tool
from loopl_actors.testing import ScriptedModel


def note(words):
    os.write(1, f"{words}\n".encode())


def reply(request):
    prompt = [m.text for m in request.messages if m.role == "user" and m.text][-1]
    if not prompt.startswith("["):
        note("model echoes")
        return f"Echo: {prompt}"
    calls = json.loads(prompt)
    results = [result for message in request.messages for result in message.tool_results]
    if len(results) < len(calls):
        return ToolUse(*calls[len(results)])
    if "MODEL_HANGS" in os.environ:
        note("model hangs")
        threading.Event().wait()
    return json.dumps([[result.status, result.content] for result in results])


@tool
def calculator(expression: str, context: ToolContext) -> str:
    """Returns at once, unless the expression says what to wait for."""
    note(f"tool {expression}")
    if expression == "until cancelled":
        context.cancelled.wait()
        note("tool cancelled")
    if expression == "until draining":
        [supervisor] = pykka.ActorRegistry.get_by_class(Supervisor)
        while supervisor.ask(GetStatus()).accepting:
            context.cancelled.wait(0.01)
    return "51"


class DefaultModel(ScriptedModel):
    def load(self):
        pass


def model(source=None, real=loopl_actors.LocalModel):
    return real(source) if source else DefaultModel(reply)


loopl_actors.LocalModel, loopl_actors.calculator = model, calculator
sys.stdout.reconfigure(line_buffering=True, write_through=False)
del sys.argv[0]
runpy.run_path(sys.argv[0], run_name="__main__")
