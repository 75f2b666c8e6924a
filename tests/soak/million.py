"""Memory levels off over a million runs of every kind, in a daemon that forgets its old users."""

import itertools
import json
import queue
import sys
import time

from msgspec.structs import replace

from loopl_actors import (
    Agent,
    AgentConfig,
    Decide,
    Deferred,
    Deliver,
    FallbackModel,
    ModelUnavailableError,
    Prompt,
    Schedule,
    Tool,
    ToolContext,
    events,
    hook,
    memory,
    recall,
    sub_agent,
    tool,
)
from loopl_actors.hooks import AfterToolCallEvent
from loopl_actors.testing import ScriptedModel
from tests.soak.kit import Figure, obey
from tests.soak.scale import census
from tests.support.pictures import picture

ACTIVE, PROMPTS_EACH, SCHEDULED = 200, 3, [f"reports-{number}" for number in range(10)]
# No timeout ends a call, however long the machine is busy with other work.
PATIENT = AgentConfig(tool_timeout=86_400, hook_timeout=86_400, approval_timeout=86_400)


def count(ctx: ToolContext) -> str:
    """Count a visit."""
    ctx.progress("counting")
    ctx.state["visits"] = ctx.state.get("visits", 0) + 1
    return "counted"


@tool(needs_approval=True)
def build() -> Deferred:
    """Start a build."""
    return Deferred()


def _switch(**arguments):
    return "on"


@hook(AfterToolCallEvent)
def watch(event):
    pass


ROOMS = [Tool(f"light_{n}", f"Switch the light of room {n}. " * 5, {}, _switch) for n in range(60)]
TOOLS = [count, build, recall, *memory(scope=str), sub_agent("porter", "Helps.", tools=ROOMS)]


def script(request):
    offered = request.messages[-1].is_offer
    return obey(replace(request, messages=request.messages[:-1]) if offered else request)


def call(name, **arguments):
    return {"text": f"call {name} {json.dumps(arguments)}", "tools": [name]}


def hundred_runs(number):
    """The keywords of their commands. What a cache could keep is new each time."""
    note = call("keep_note", text=f"Parcel {number} is late.")
    return [
        *({"text": f"Hello, {number} and {each}."} for each in range(82)),
        *[call("count")] * 8,
        *[{"text": "Report.", "at": 0}] * 2,
        call("build"),
        call("porter", task=f'call light_{number % 60} {{"try": {number}}}'),
        call("recall", query=f"hello {number}"),
        note | {"tools": ["keep_note", "find_notes"]},
        {"text": "See.", "images": [picture((number % 256, number // 256 % 256, 0))]},
        {"text": "Hello.", "model": "unreliable"},
        {"text": f"{number} is a long story. " * 24, "model": "small"},
    ]


class Daemon(Agent):
    """Keeps `ACTIVE` runs going, so that they share their syncs, and checks how each one ends."""

    def __init__(self, store):
        model, down = ScriptedModel(script), ScriptedModel(lambda _: ModelUnavailableError())
        models = {"unreliable": FallbackModel(down, model), "small": ScriptedModel(script, 200)}
        parts = {"tools": TOOLS, "hooks": [watch], "store": store, "config": PATIENT}
        super().__init__(model, models=models, **parts)
        self._endings, self._numbers, self.ended = queue.SimpleQueue(), itertools.count(), 0
        for name in SCHEDULED:
            self.subscribe(self, name)

    def tell(self, event):
        if isinstance(event, events.Terminal | events.ApprovalNeeded | events.ResultNeeded):
            self._endings.put(event)

    def serve(self, group, runs):
        """A new group of users sends that many prompts, a few each."""
        hundreds = (hundred_runs(next(self._numbers)) for _ in range(runs // 100))
        users = itertools.cycle(range(runs // PROMPTS_EACH))
        for number, options in enumerate(itertools.chain.from_iterable(hundreds)):
            if number >= ACTIVE:
                self._await_one()
            options = {"tools": [], "context": group} | options
            if "at" in options:
                name = SCHEDULED[number % len(SCHEDULED)]
                command = Schedule(conversation=name, schedule_id=f"{group}-{number}", **options)
            else:
                command = Prompt(conversation=f"{group}-{next(users)}", reply_to=self, **options)
            self.supervisor.tell(command)
        for _ in range(min(number + 1, ACTIVE)):
            self._await_one()

    def _await_one(self):
        while not isinstance(event := self._endings.get(), events.Terminal):
            if isinstance(event, events.ApprovalNeeded):
                self.supervisor.tell(Decide(event.approval_id, True))
            else:
                self.supervisor.tell(Deliver(event.tool_use_id, "green"))
        results = [each for message in event.result.messages for each in message.tool_results]
        assert event.result.outcome == "answered", event
        assert all(each.status == "success" for each in results), event
        self.ended += 1 + any(use.name == "porter" for use in _uses(event.result))


def _uses(result):
    return (use for message in result.messages for use in message.tool_uses)


def check(folder, runs=1_000_000, groups=100):
    samples = []
    with Daemon(store := folder / "agent.db") as agent:
        for group in range(groups):
            old = [each.conversation for each in agent.conversations()]
            agent.serve(group, runs // groups)
            agent.forget(*old)
            agent.forget_notes(group - 1)
            megabytes, threads, files = census()
            samples.append((megabytes, sys.getallocatedblocks(), store.stat().st_size / 1e6))
            print(
                f"{agent.ended:,} runs: {megabytes:.1f} MB, {samples[-1][1]:,} objects, {threads} "
                f"threads, {files} files, a store of {samples[-1][2]:.1f} MB, "
                f"{time.process_time():.0f} s of CPU",
                flush=True,
            )
        assert agent.ended == runs and agent.status().states == {} and not agent.schedules()
    early, middle, last = samples[groups // 10], samples[groups // 2], samples[-1]
    return [
        Figure("runs", runs),
        Figure("MB resident after a tenth of them", early[0]),
        Figure("MB resident after half", middle[0]),
        Figure("MB of growth in the second half", last[0] - middle[0], 5),
        Figure("growth of Python's objects in the second half", last[1] - middle[1], 20_000),
        Figure("MB in the store after half", middle[2]),
        Figure("MB of the store's growth in the second half", last[2] - middle[2], 5),
    ]
