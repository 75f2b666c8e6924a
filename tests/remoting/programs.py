"""A daemon and its clients, as processes to kill and freeze."""

import signal
import sys
import threading
from pathlib import Path

from loopl_actors import Agent, Prompt, Shutdown, events, tool
from loopl_actors.testing import ScriptedModel
from tests.soak.kit import Inbox, obey
from tests.support.hosts import say


def daemon(store, notes):
    """Its tools append their argument to the file `notes`. SIGTERM shuts it down."""

    def send(note: str) -> str:
        """Send a note."""
        with Path(notes).open("a") as file:
            file.write(f"{note}\n")
        return "sent"

    def send_slowly(note: str) -> None:
        """Send a note, and never return."""
        send(note)
        threading.Event().wait()

    tools = [send, send_slowly, tool(name="gated", needs_approval=True)(send)]
    agent = Agent(ScriptedModel(obey), tools=tools, store=store)
    signal.signal(signal.SIGTERM, lambda *_: agent.supervisor.tell(Shutdown()))
    say("ready")
    while not agent.supervisor.actor_stopped.wait(0.05):
        pass
    agent.shutdown()


def follow(store, text):
    """Subscribe and send a prompt. Print the names of a few events, and then the answer."""

    class Printer(Inbox):
        def tell(self, event):
            if isinstance(event, events.Accepted | events.ApprovalNeeded | events.EventsMissed):
                say(type(event).__name__)
            super().tell(event)

    with Agent.connect(store) as agent:
        agent.subscribe(Printer(), "watched")
        agent.supervisor.tell(Prompt(text, "followed", inbox := Printer()))
        say(inbox.result().text)


def loaded_modules(store):
    with Agent.connect(store) as agent:
        agent("hello")
    say(*sys.modules)


if __name__ == "__main__":
    globals()[sys.argv[1]](*sys.argv[2:])
