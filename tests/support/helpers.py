"""Recipients of events, and scripts for a `ScriptedModel`, that many tests use."""

import queue

import pykka

from loopl_actors import events


class Listener(pykka.ThreadingActor):
    """A user's own actor, which hands what it is told to the test."""

    def __init__(self, heard):
        super().__init__()
        self.heard = heard

    def on_receive(self, message):
        self.heard.tell(message)


class Heard:
    def __init__(self):
        self.queue, self.all = queue.SimpleQueue(), []

    def tell(self, message):
        self.queue.put(message)

    def until(self, kind=events.Terminal, timeout=300):
        while True:
            self.all.append(self.queue.get(timeout=timeout))
            if isinstance(self.all[-1], kind):
                return self.all[-1]


def results(messages):
    return [result for message in messages for result in message.tool_results]


def call_then_echo(*uses):
    """A script that makes these calls, and answers with their results."""

    def script(request):
        answered = request.messages[-1].tool_results
        return " | ".join(result.content for result in answered) if answered else list(uses)

    return script
