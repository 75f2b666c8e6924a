"""A prompt or a sub-agent chooses its model by name."""

import time
from queue import SimpleQueue

import pytest

from loopl_actors import (
    Agent,
    EventLoopError,
    ModelUnavailableError,
    RefusedError,
    ToolUse,
    Usage,
    events,
    hook,
    hooks,
    sub_agent,
)
from loopl_actors.runtime.clock import SystemClock
from loopl_actors.testing import ScriptedModel
from tests.soak.kit import until
from tests.support.pictures import picture


class Later(SystemClock):
    def now(self):
        return super().now() + 7200


class Named(ScriptedModel):
    """Answers with its name, after handing the prompt to the sub-agent that it names."""

    def __init__(self, name):
        super().__init__(self.reply)
        self.name, self.calls = name, []

    def reply(self, request):
        last = request.messages[-1]
        if last.text in [tool.name for tool in request.tools]:
            return ToolUse(last.text, {"task": "Go."})
        return " ".join([self.name, *(result.content for result in last.tool_results)])

    def open(self):
        self.calls.append("open")

    def prepare(self, request):
        self.calls += ["prepare"] * bool(request.messages)

    def forget(self, conversation, store):
        self.calls.append(f"forget {conversation}")

    def close(self):
        self.calls.append("close")


def test_a_sub_agent_has_its_own_model_or_its_callers(start):
    choices = {"same": None, "critic": "strong", "clerk": "default"}
    tools = [sub_agent(name, "Helps.", model=model) for name, model in choices.items()]
    agent = start(Named("usual"), models={"strong": Named("strong")}, tools=tools)
    assert [agent(name).text for name in choices] == ["usual usual", "usual strong", "usual usual"]
    chosen = [agent(name, model="strong").text for name in choices]
    assert chosen == ["strong strong", "strong strong", "strong usual"]


def test_every_model_is_opened_told_to_forget_and_closed():
    usual, strong = Named("usual"), Named("strong")
    with Agent(usual, models={"strong": strong}, tools=[sub_agent("same", "Helps.")]) as agent:
        agent("same", model="strong")
        until(lambda: "prepare" in strong.calls)
        agent.forget("default")
    assert usual.calls[0] == "open" and usual.calls[-1] == "close"
    assert "forget default" in usual.calls and "prepare" not in usual.calls
    assert {*strong.calls} == {*usual.calls, "prepare"}


def test_each_model_is_prepared_with_the_tools_that_it_will_be_shown(start):
    class Prepared(ScriptedModel):
        def prepare(self, request):
            hints[self.context_length].put(request)

    hints = {1000: SimpleQueue(), 100_000: SimpleQueue()}
    small, large = (Prepared([], length) for length in hints)
    tools = [sub_agent(f"helper{n}", "Helps. " * 50) for n in range(40)]
    start(small, models={"large": large}, tools=tools, system_prompt="Be brief.")
    for length, shown in ((1000, 1), (100_000, 40)):
        hint = hints[length].get(timeout=60)
        assert (hint.system_prompt, hint.messages, len(hint.tools)) == ("Be brief.", (), shown)


def test_a_wrong_name_is_refused_at_once(start):
    agent = start(models={"strong": Named("strong")})
    with pytest.raises(EventLoopError, match=r"'storng', but there are \['default', 'strong'\]"):
        agent("Hello.", model="storng")
    assert agent.runs() == []
    with pytest.raises(TypeError, match="must be a name"):
        agent("Hello.", model=Named("strong"))
    inner = sub_agent("critic", "Helps.", model="strong")
    with pytest.raises(ValueError, match="critic names the model 'strong'"):
        start(tools=[sub_agent("outer", "Helps.", tools=[inner])])
    with pytest.raises(RefusedError, match="critic names the model 'strong'"):
        start().tools.add(inner)
    with pytest.raises(ValueError, match="cannot name a model"):
        start(models={"default": Named("strong")})
    with pytest.raises(TypeError, match="is not a model"):
        start(models={"strong": "claude"})


def test_the_choice_outlasts_restarts_and_waits_for_a_missing_model(store):
    down = ScriptedModel([ModelUnavailableError("down")])
    with Agent(Named("usual"), models={"strong": down}, store=store) as agent:
        with pytest.raises(EventLoopError):
            agent("Hello.", model="strong")
        assert agent.runs()[0].state == "suspended"
    with Agent(Named("usual"), store=store) as agent:
        (result,) = agent.resume()
        assert (result.reason, result.final) == ("unknown_model", False)
        assert "'strong'" in result.summary and agent.runs()[0].state == "suspended"
    with Agent(Named("usual"), models={"strong": Named("strong")}, store=store) as agent:
        (result,) = agent.resume()
        assert [message.text for message in result.messages] == ["Hello.", "strong"]
        assert result.metrics.cycle_count == 1


def test_each_model_has_its_own_context_length(start):
    small, large = ScriptedModel(["Small."], 1000), ScriptedModel(["Large."] * 10, 100_000)
    agent = start(small, models={"large": large})
    for _ in range(10):
        agent("word " * 200, model="large")
    agent("Hello.")
    assert len(large.requests[-1].messages) == 19 and len(small.requests[0].messages) < 5


def test_each_model_has_its_own_estimate_which_is_stored(store):
    def counting(per_word):
        def reply(request):
            words = sum(len(message.text.split()) for message in request.messages)
            counted.append(words * per_word)
            return ["Yes.", Usage(counted[-1], 1)]

        return ScriptedModel(reply, 100_000)

    projected, counted = [], []
    watch = hook(hooks.BeforeModelCallEvent)(lambda e: projected.append(e.projected_input_tokens))
    for _ in range(3):
        with Agent(counting(1), models={"dear": counting(4)}, hooks=[watch], store=store) as agent:
            agent("word " * 1000)
            agent("word " * 1000, model="dear")
    assert projected[2:] == pytest.approx(counted[2:], rel=0.1)


def test_a_schedule_keeps_its_model_and_images_and_its_tick_waits_for_a_missing_model(store, inbox):
    strong = ScriptedModel(["Checked."])
    with Agent(Named("usual"), models={"strong": strong}, store=store) as agent:
        with pytest.raises(RefusedError, match="'storng'"):
            agent.schedule("Check.", every=60, model="storng")
        agent.schedule("Check.", at=time.time() + 3600, model="strong", images=[picture()])
    with Agent(Named("usual"), store=store, clock=Later()) as agent:
        agent.subscribe(inbox)
        agent.resume(wait=False)
        assert inbox.take(events.ForceStop).result.reason == "unknown_model"
    with Agent(Named("usual"), models={"strong": strong}, store=store) as agent:
        assert [result.text for result in agent.resume()] == ["Checked."]
    assert strong.requests[0].messages[0].images[0].data == picture().data
