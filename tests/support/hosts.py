"""Programs that embed an agent, for tests that need a whole process to signal or to watch exit."""

import asyncio
import signal
import sys
import threading
import time
from pathlib import Path

from loopl_actors import (
    Agent,
    Deferred,
    LocalModel,
    Prompt,
    Shutdown,
    Stop,
    ToolContext,
    events,
    hook,
    sub_agent,
    tool,
)
from loopl_actors.hooks import BeforeInvocationEvent
from loopl_actors.testing import ScriptedModel
from tests.soak.daemon import die_at_commit
from tests.soak.kit import Hang, Inbox, obey, until

GATED = 'call gated {"note": "once"}'
DELEGATED = 'call helper {"task": "call gated {\\"note\\": \\"once\\"}"}'


def sent(store):
    log = Path(f"{store}.sent")
    return log.read_text().split() if log.exists() else []


def say(*words):
    print(*words, flush=True)


def office(store, **parts):
    """An agent whose tools append their argument to a file beside the store."""

    def send(note: str) -> str:
        """Send a note."""
        with open(f"{store}.sent", "a") as file:
            file.write(f"{note}\n")
        return "sent"

    def send_slowly(note: str) -> None:
        """Send a note, and never return."""
        say(send(note))
        threading.Event().wait()

    gated = tool(name="gated", needs_approval=True)(send)
    tools = [send, send_slowly, gated, sub_agent("helper", "Help.", tools=[gated])]
    return Agent(ScriptedModel(obey), tools=tools, store=store, **parts)


def wait_for_approval(store, text):
    office(store).supervisor.tell(Prompt(text, reply_to=(inbox := Inbox())))
    asked = inbox.take(events.ApprovalNeeded)
    say(asked.approval_id, asked.deadline)
    signal.pause()


def run(store, text):
    """Run one prompt, and keep the store."""
    say(office(store)(text))
    signal.pause()


@tool
def build(ctx: ToolContext) -> Deferred:
    """Start a build."""
    ctx.state["builds"] = ctx.state.get("builds", 0) + 1
    return Deferred(timeout=1000)


BUILDER = sub_agent("helper", "Help.", tools=[build])


def ticking_replica(store):
    """Print the id of the call that the first tick's sub-agent defers."""
    signal.signal(signal.SIGTERM, lambda *_: sys.exit())
    with Agent(ScriptedModel(obey), tools=[BUILDER], store=store) as agent:
        agent.subscribe(inbox := Inbox(), "default")
        agent.schedule('call helper {"task": "call build"}', every=0.2)
        say(inbox.take(events.ResultNeeded).tool_use_id)
        threading.Event().wait()


def die_after_one_commit(store, text):
    """Send a prompt or, with no text, a stop."""
    die_at_commit(1, before=False)
    office(store).supervisor.tell(Prompt(text, if_busy="replace") if text else Stop())
    signal.pause()


def drain_on_sigterm(store):
    agent, inbox = office(store), Inbox()
    signal.signal(signal.SIGTERM, lambda *_: agent.supervisor.tell(Shutdown(drain=0.05)))
    agent.supervisor.tell(Prompt('call send_slowly {"note": "once"}', reply_to=inbox))
    until(lambda: inbox.all(events.Terminal))
    say(inbox.result().reason)


def leave_with_code_hanging(shut_down):
    hang = Hang()

    def stuck() -> None:
        """Block."""
        hang()

    async def stuck_in_a_thread() -> None:
        """Block a helper thread."""
        await asyncio.to_thread(hang)

    async def stuck_on_the_loop() -> None:
        """Block the event loop."""
        hang()

    @hook(BeforeInvocationEvent)
    def slow(event):
        if event.conversation == "hook":
            hang()

    def script(request):
        return hang() if request.conversation == "model" else obey(request)

    tools = [stuck, stuck_in_a_thread, stuck_on_the_loop]
    agent = Agent(ScriptedModel(script), tools=tools, hooks=[slow])
    for name in ("hook", "model", *(each.__name__ for each in tools)):
        agent.supervisor.tell(Prompt(f"call {name}", name))
        hang.reached()
    if shut_down == "True":
        agent.shutdown()
    say("leaving")


def serve(gguf):
    """Answer with a real model before and after a Ctrl-C, and print the worker's id each time."""
    signal.signal(signal.SIGINT, signal.default_int_handler)
    model = LocalModel(gguf, context_length=256, max_tokens=2)
    with Agent(model) as agent:
        while True:
            assert agent.supervisor.ask(Prompt("Hello.")).result.text
            try:
                say(model.pid)
                while True:
                    time.sleep(0.05)
            except KeyboardInterrupt:
                pass


if __name__ == "__main__":
    globals()[sys.argv[1]](*sys.argv[2:])
