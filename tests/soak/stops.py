"""`Stop` ends a run at once in every state, and frees the worker within one slice of prefill."""

import asyncio
import contextlib
import itertools
import math
import random
import time
from dataclasses import dataclass

from loopl_actors import (
    Agent,
    AgentConfig,
    GetStatus,
    LocalModel,
    Model,
    ModelThrottledError,
    Prompt,
    Stop,
    events,
    hook,
    sub_agent,
    tool,
)
from loopl_actors.hooks import BeforeModelCallEvent
from loopl_actors.testing import ScriptedModel
from tests.soak.kit import Figure, Hang, Inbox, obey, until
from tests.soak.worker import TINY

LIMIT_MS = 20


class Silent(Model):
    def __init__(self, hang):
        self._hang = hang

    def stream(self, request):
        yield self._hang()


class Timed(Inbox):
    def end_ms(self, act):
        """Milliseconds from an action until this thread has the terminal event in hand."""
        began = time.perf_counter()
        act()
        result = self.result()
        ended = time.perf_counter()
        assert result.reason == "cancelled", result
        return (ended - began) * 1000


@dataclass
class Case:
    """How to bring a run to a state. It is there at the event `sign`, or else once it hangs."""

    state: str
    text: str = "hello"
    sign: type | None = None
    model: Model | None = None
    agent: dict | None = None
    output: type | None = None


def cases(hang):
    def stuck() -> None:
        """Block."""
        hang()

    async def waiting() -> None:
        """Wait."""
        await asyncio.Event().wait()

    @hook(BeforeModelCallEvent)
    def slow(event):
        hang()

    class Manager:
        reduce_context = hang

    @dataclass
    class Answer:
        __post_init__ = hang.__call__

    gated = tool(name="gated", needs_approval=True)(stuck)
    tools = {"tools": [stuck, waiting, gated, sub_agent("helper", "Help.", tools=[stuck])]}
    flood = ScriptedModel(lambda request: itertools.repeat("word "))
    busy = ScriptedModel(lambda request: ModelThrottledError())
    managed = {"config": AgentConfig(conversation_manager=Manager())}
    return {
        "a silent model": Case("CallingModel", model=Silent(hang)),
        "a model that floods": Case("CallingModel", sign=events.Text, model=flood),
        "backoff": Case("BackingOff", sign=events.Throttle, model=busy),
        "a hung manager": Case("ReducingContext", "word " * 10_000, agent=managed),
        "a hung sync tool": Case("RunningTools", "call stuck", agent=tools),
        "a hung async tool": Case("RunningTools", "call waiting", events.ToolStarted, agent=tools),
        "an approval": Case("RunningTools", "call gated", events.ApprovalNeeded, agent=tools),
        "a sub-agent": Case("RunningTools", 'call helper {"task": "call stuck"}', agent=tools),
        "a hung output check": Case("CheckingOutput", "{}", output=Answer),
        "a hook, from its return": Case("RunningHooks", agent={"hooks": [slow]}),
    }


@contextlib.contextmanager
def brought_to(name, store=None):
    """An agent whose one run is in the state that the case names."""
    with contextlib.ExitStack() as stack:
        hang = Hang()
        case, inbox = cases(hang)[name], Timed()
        model = case.model or ScriptedModel(obey)
        agent = stack.enter_context(Agent(model, store=store, **case.agent or {}))
        stack.enter_context(hang)
        agent.supervisor.tell(Prompt(case.text, reply_to=inbox, output=case.output))
        inbox.take(case.sign) if case.sign else hang.reached()
        assert case.state in agent.status().states
        yield agent, inbox, hang


def stop_running(name, store=None):
    with brought_to(name, store) as (agent, inbox, hang):
        if "hook" not in name:
            return inbox.end_ms(agent.stop)
        agent.stop()
        until(lambda: "Cancelling" in agent.supervisor.ask(GetStatus()).states)
        return inbox.end_ms(hang.release)


def stop_queued():
    with brought_to("a hung sync tool") as (agent, _, _):
        agent.supervisor.tell(prompt := Prompt("next", reply_to=(inbox := Timed())))
        inbox.take(events.Accepted)
        return inbox.end_ms(lambda: agent.stop(run_id=prompt.run_id))


def stop_suspended(store):
    with brought_to("backoff", store):
        pass
    with Agent(ScriptedModel(obey), store=store) as agent:
        agent.subscribe(inbox := Timed())
        assert [run.state for run in agent.runs()] == ["suspended"]
        return inbox.end_ms(agent.stop)


def stop_prefill(agent, model, chance, number):
    """Stop a long prompt as it is read. Returns the time, and the slices read after the stop."""
    inbox, first = Timed(), model.stats().steps
    text = " ".join(str(chance.randrange(10)) for _ in range(900))
    agent.supervisor.tell(Prompt(text, f"long-{number}", inbox))
    until(lambda: model.stats().steps > first)
    time.sleep(chance.uniform(0, 0.02))
    elapsed = inbox.end_ms(lambda: agent.supervisor.tell(Stop(f"long-{number}")))
    stopped = model.stats().steps
    # The worker answers this between two steps, so by then it has reported every step it took.
    agent.forget(f"long-{number}")
    time.sleep(0.1)  # Time for a worker that is not free to give itself away.
    return elapsed, model.stats().steps - stopped


def p99(samples):
    return sorted(samples)[math.ceil(0.99 * len(samples)) - 1]


def check(folder, samples=300):
    """The stores are in memory, which leaves the disk's sync out, except where it says so."""
    times = {name: [stop_running(name) for _ in range(samples)] for name in cases(Hang())}
    times["a queued prompt"] = [stop_queued() for _ in range(samples)]
    synced = [stop_running("a hung sync tool", folder / f"{n}.db") for n in range(samples)]
    suspended = [stop_suspended(folder / f"{n}-suspended.db") for n in range(samples)]
    chance, model = random.Random(4), LocalModel(TINY, context_length=2048, max_tokens=4)
    with Agent(model) as agent:
        agent.supervisor.ask(Prompt("Hello."))
        # Or the worker would read ahead for that conversation once it is free, which is a step too.
        agent.forget("default")
        stops = [stop_prefill(agent, model, chance, n) for n in range(max(samples // 3, 1))]
        assert agent.supervisor.ask(Prompt("Hello.", "after")).result.text
    times["prefill in the real worker"], slices = zip(*stops, strict=True)
    assert max(slices) < 1800 // 256 // 2, "the worker read on"
    return [
        *(Figure(f"p99 ms, {name}", p99(each), LIMIT_MS) for name, each in times.items()),
        Figure("p99 ms, a hung sync tool, with a store file and its sync", p99(synced)),
        Figure("p99 ms, a suspended run, with a store file and its sync", p99(suspended)),
        Figure("most slices of prefill finished after a stop", max(slices), 2),
    ]
