"""Replay: always the same, and with real tools, hooks and actors."""

import asyncio
import os
import sys
import threading
from pathlib import Path

import pykka
import pytest
from msgspec.structs import replace

from loopl_actors import (
    Agent,
    AgentConfig,
    Budget,
    Decide,
    GetMessages,
    GetStatus,
    ModelThrottledError,
    Prompt,
    ToolContext,
    events,
    hook,
    sub_agent,
    tool,
)
from loopl_actors.hooks import BeforeToolCallEvent
from loopl_actors.testing import Report, ScriptedModel, Stage, VirtualClock, replay
from loopl_actors.testing.scenario import stage
from loopl_actors.testing.scenario.file import Scenario, load
from tests.soak.kit import until

STORIES = sorted((Path(__file__).parents[2] / "scenarios").rglob("*.yaml"))
REPEATS = int(os.environ.get("LOOPL_REPEATS", "3"))


@pytest.fixture
def jittery_threads():
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-6)
    yield
    sys.setswitchinterval(interval)


@pytest.mark.usefixtures("jittery_threads")
def test_every_scenario_gives_the_same_whole_trace_every_time_and_leaves_no_thread():
    threads = set(threading.enumerate())
    assert len(STORIES) > 100
    for scenario in map(load, STORIES):
        first, *others = (replay(scenario) for _ in range(REPEATS))
        first.check()
        assert all(other.trace == first.trace for other in others), scenario.path
        for wrong in _spoiled(scenario):
            assert not Report(wrong, first.trace, []).passed, scenario.path
    until(lambda: set(threading.enumerate()) <= threads)


def _spoiled(scenario):
    """The same scenario with one expected value wrong, for each value that it has."""
    expect = scenario.spec.expect
    for index, pattern in enumerate(expect):
        for key in pattern.fields:
            wrong = replace(pattern, fields=pattern.fields | {key: "wrong"})
            story = replace(scenario.spec, expect=[*expect[:index], wrong, *expect[index + 1 :]])
            yield Scenario(scenario.path, scenario.text, scenario.root, story)


def test_more_tools_wait_at_once_than_the_pool_has_threads(write):
    path = write("""
        config: {limits: {threads: 1}}
        tools: {work: {takes: 7}}
        model: [{call: work, times: 2}, {say: Done., times: 2}]
        steps: [prompt: Go., prompt: {text: Go., conversation: other}]
        expect: [Finished: {at: 7}, Finished: {at: 7}]
    """)
    replay(path).check()


def test_real_tools_do_the_work_at_the_scripted_pace(write):
    order = []

    @tool
    def add(a: int, b: int, context: ToolContext) -> str:
        order.append("add")
        return f"{a + b} for {context.context}"

    async def fetch(url: str) -> dict:
        await asyncio.sleep(0)
        order.append("fetch")
        return {"url": url}

    path = write("""
        tools: {add: {returns: scripted, takes: 5}}
        model: [call: [add: {a: 1, b: 2}, fetch: {url: x}, add: {a: one}], Done.]
        steps: [prompt: {text: Go., context: ann}]
        expect:
          - ToolFinished: {call: c3, status: error, result: Bad arguments...}
          - ToolFinished: {result: {url: x}, at: 0}
          - ToolFinished: {result: 3 for ann, at: 5}
          - Finished
    """)
    replay(path, tools=[add, fetch]).check()
    assert order == ["fetch", "add"]


def test_a_real_sub_agent_keeps_its_real_tools(write):
    def search() -> str:
        return "found"

    path = write("""
        model: [call: {research: {task: Look.}}, call: search, Here., Done.]
        steps: [prompt: Go.]
        expect: [ToolFinished: {result: found}, Finished, ToolFinished: {result: Here.}, Finished]
    """)
    replay(path, tools=[sub_agent("research", "", tools=[search])]).check()


def test_a_real_hook_and_config_replace_the_scripted_ones(write):
    @hook(BeforeToolCallEvent)
    async def guard(event):
        event.cancel_tool = "the real guard"

    path = write("""
        tools: {erase: gone}
        hooks: {name: guard, on: BeforeToolCallEvent, raise: ValueError}
        model: [call: erase]
        steps: [prompt: Go.]
        expect: [ToolFinished: {result: ...the real guard}, Finished: {reason: budget}]
    """)
    replay(path, hooks=[guard], config=AgentConfig(budget=Budget(max_iterations=1))).check()


def test_a_real_tool_may_ask_its_supervisor(write):
    def consult() -> str:
        with pytest.raises(Exception, match="cannot wait for a prompt"):
            playing.supervisor.ask(Prompt("Again."))
        return playing.supervisor.ask(Prompt("Help.", conversation="expert")).result.text

    path = write("""
        model: [call: consult, {say: Advice., takes: 9}, Done.]
        steps: [prompt: Go.]
        expect: [Finished: {conversation: expert}, ToolFinished: {result: Advice., at: 9}, Finished]
    """)
    with Stage(path, tools=[consult]) as playing:
        playing.play().check()


def test_a_real_tool_that_hangs_fails_the_replay(write, monkeypatch):
    release = threading.Event()

    def hang() -> None:
        monkeypatch.setattr(stage, "HANG_TIMEOUT_S", 0.2)
        release.wait()

    monkeypatch.setattr(stage, "HANG_TIMEOUT_S", 1)
    report = replay(write("model: [call: hang]\nsteps: [prompt: Go.]"), tools=[hang])
    release.set()
    assert "does it hang?" in str(report)


class Reviewer(pykka.ThreadingActor):
    def __init__(self, supervisor):
        super().__init__()
        self.supervisor = supervisor

    def on_receive(self, asked):
        self.supervisor.tell(Decide(asked.approval_id, asked.tool_use.input["to"] == "staging"))


class Bot(pykka.ThreadingActor):
    def __init__(self, supervisor, reviewer):
        super().__init__()
        self.supervisor, self.reviewer, self.answers = supervisor, reviewer, []

    def on_receive(self, message):
        match message:
            case str():
                self.supervisor.tell(Prompt(message, reply_to=self.actor_ref))
            case events.ApprovalNeeded():
                self.reviewer.tell(message)
            case events.Finished(result):
                summary = self.supervisor.ask(Prompt(f"Shorten: {result}", conversation="notes"))
                self.answers.append(summary.result.text)


@pytest.mark.usefixtures("jittery_threads")
def test_the_clock_waits_for_the_users_own_actors(write):
    path = write("""
        actors: true
        tools: {deploy: {returns: ok, takes: 20, needs_approval: true}}
        model:
          - call: {deploy: {to: staging}}
          - call: {deploy: {to: production}}
          - Only staging is deployed.
          - {say: Staging only., takes: 3}
        expect:
          - ToolFinished: {status: success, at: 20}
          - ToolFinished: {status: error, result: ...denied..., at: 20}
          - Finished: {run: r1}
          - Finished: {run: r2, conversation: notes, at: 23}
    """)
    for _ in range(10 * REPEATS):
        with Stage(path) as playing:
            reviewer = Reviewer.start(playing.supervisor)
            bot = Bot.start(playing.supervisor, reviewer)
            try:
                bot.tell("Deploy.")
                playing.play(bot, reviewer).check()
                assert bot.proxy().answers.get() == ["Staging only."]
            finally:
                bot.stop(block=False)
                reviewer.stop(block=False)


def test_the_tests_own_thread_may_ask(write):
    path = write("actors: true\nmodel: {say: Hello., takes: 60}\nexpect: [Finished: {at: 60}]")
    with Stage(path) as playing:
        assert playing.supervisor.ask(Prompt("Hi")).result.text == "Hello."
        playing.play().check()
        assert len(playing.supervisor.ask(GetMessages()).messages) == 2
        assert playing.supervisor.ask(GetStatus()).running == 0
        assert playing.supervisor.stop()


def test_a_virtual_clock_skips_a_backoff():
    clock, delays = VirtualClock(), []
    model = ScriptedModel([ModelThrottledError(), ModelThrottledError(), "Hello."])
    with Agent(model, clock=clock) as agent:
        for event in agent.stream("Hi"):
            if isinstance(event, events.Throttle):
                delays.append(clock.wait_for_timer())
                clock.advance(delays[-1])
    assert (delays, clock.now(), event.result.text) == ([4, 8], 12, "Hello.")
