"""What a hook, an approval or an error has decided cannot be got round."""

from dataclasses import dataclass

import pytest

from loopl_actors import (
    Agent,
    AgentConfig,
    EventLoopError,
    Message,
    MessageStop,
    Model,
    ModelThrottledError,
    Prompt,
    RequestRejectedError,
    Retry,
    Tool,
    ToolContext,
    ToolUse,
    events,
    hook,
    hooks,
    tool,
)
from loopl_actors.testing import ScriptedModel
from tests.soak.kit import Hang, Inbox, first_result, obey

CARD = "4242424242424242"


@hook(hooks.BeforeInvocationEvent)
def redact(event):
    event.messages = [Message(m.role, m.text.replace(CARD, "XXXX")) for m in event.messages]


@pytest.mark.parametrize("then", ["passes", "cancels", "raises"])
@pytest.mark.parametrize("if_busy", ["queue", "steer"])
def test_what_a_hook_takes_out_of_a_prompt_leaves_the_store(tmp_path, then, if_busy):
    @hook(hooks.BeforeInvocationEvent)
    def next_hook(event):
        if event.run_id == "card":
            event.cancel = then == "cancels"
            assert then != "raises"

    def wait() -> None:
        hang()

    inbox, parts = Inbox(), {"hooks": [redact, next_hook], "store": tmp_path / "agent.db"}
    with Hang() as hang, Agent(ScriptedModel(obey), tools=[wait], **parts) as agent:
        agent.supervisor.tell(Prompt("call wait"))
        hang.reached()
        agent.supervisor.tell(Prompt(f"Use {CARD}.", "default", inbox, "card", if_busy))
        inbox.take(events.Accepted)
        hang.release()
        inbox.result()
        assert agent.runs(run_id="card")[0].text == "Use XXXX."
        assert CARD not in repr((agent.runs(), agent.history(), inbox.seen))
    assert not any(
        CARD.encode() in path.read_bytes() for path in tmp_path.iterdir() if path.is_file()
    )


@pytest.mark.parametrize(
    ("offered", "asked", "runs"),
    [([], "wipe", False), ([], "alias", False), (["alias"], "alias", True), (None, "wipe", False)],
)
def test_a_hook_may_route_a_call_but_not_round_a_ban(offered, asked, runs):
    wipe, alias = (tool(name=name)(lambda: "wiped") for name in ("wipe", "alias"))

    @hook(hooks.BeforeModelCallEvent)
    def offer(event):
        event.tools = [spec for spec in event.tools if offered is None or spec.name in offered]

    @hook(hooks.BeforeToolCallEvent)
    def route(event):
        event.selected_tool = wipe

    with Agent(ScriptedModel(obey), tools=[wipe, alias], hooks=[offer, route]) as agent:
        result = agent(f"call {asked}", tools=[] if offered is None else None)
    assert (result.text == "wiped") == runs


def reply_with(*calls):
    @hook(hooks.AfterModelCallEvent)
    def stand_in(event):
        if event.exception is not None:
            event.stop_response = hooks.ModelStopResponse(Message("assistant", calls), "tool_use")

    return stand_in


def test_a_ban_holds_for_a_reply_that_a_hook_gives_in_place_of_a_failed_model():
    @hook(hooks.BeforeModelCallEvent)
    def offer_nothing(event):
        event.tools = []

    model, wipe = ScriptedModel([KeyError(), "Done."]), tool(name="wipe")(lambda: "wiped")
    with Agent(model, tools=[wipe], hooks=[offer_nothing, reply_with(ToolUse("wipe"))]) as agent:
        assert first_result(agent("Go")).status == "error"


def test_no_hook_can_give_two_calls_one_id():
    @hook(hooks.AfterModelCallEvent)
    def twice(event):
        if (response := event.stop_response) and (calls := response.message.tool_uses):
            message = Message("assistant", calls * 2)
            event.stop_response = hooks.ModelStopResponse(message, "tool_use")

    def key(call: ToolContext) -> str:
        return call.tool_use_id

    model = ScriptedModel([ToolUse("key", id="streamed"), KeyError(), KeyError(), "Done."])
    with Agent(model, tools=[key], hooks=[twice, reply_with(ToolUse("key", id="0"))]) as agent:
        keys = [r.content for message in agent("Go").messages for r in message.tool_results]
    assert len(set(keys)) == 6 and keys[0] == "streamed"


class Empty(Exception):
    def __len__(self):
        return 0


class Undecided(Exception):
    def __bool__(self):
        raise ValueError("the truth of this is ambiguous")


@pytest.fixture(params=[Empty, Undecided])
def fail(request):
    def fail(*arguments):
        raise request.param

    return fail


@pytest.mark.parametrize("event", hooks.HookEvent.__subclasses__())
def test_a_hook_that_raises_an_odd_error_fails_closed(event, fail):
    with Agent(ScriptedModel(obey), tools=[tool(name="act")(lambda: "acted")]) as agent:
        agent.hooks.add(hook(event)(fail))
        result = agent.supervisor.ask(Prompt("call act")).result
    assert result.reason == "hook_error" or "hook failed" in result.text.lower()


def test_other_code_that_raises_an_odd_error_fails_closed(fail):
    class Late(Model):
        def stream(self, request):
            yield from ScriptedModel(["Fine."]).stream(request)
            fail()

    class Manager:
        reduce_context = fail

    class Forgetful(ScriptedModel):
        forget = fail

    @dataclass
    class Output:
        __post_init__ = fail

    def reason(model, text, config=AgentConfig(), **options):  # noqa: B008
        with Agent(model, config=config) as agent:
            return agent.supervisor.ask(Prompt(text, **options)).result.reason

    assert reason(Late(), "Hi") == "model_error"
    assert reason(ScriptedModel(obey), "{}", output=Output) == "invalid_output"
    managed = AgentConfig(conversation_manager=Manager())
    assert reason(ScriptedModel(obey), "word " * 10_000, managed) == "manager_error"
    tools = [Tool("act", "", {}, fail), Tool("gated", "", {}, lambda: "ran", needs_approval=fail)]
    with Agent(Forgetful(obey), tools=tools) as agent:
        assert {first_result(agent(f"call {t.name}")).status for t in tools} == {"error"}
        with pytest.raises(Exception, match=r"Empty|Undecided"):
            agent.forget("default")


def test_objects_that_test_as_false_still_count():
    class Rules(list):
        def __call__(self, *arguments):
            self.calls = getattr(self, "calls", 0) + 1
            return True

    class Letters(list):
        tell = list.append

    guard, test, letters = hook(hooks.BeforeToolCallEvent)(Rules()), Rules(), Letters()
    gated = Tool("gated", "", {}, lambda: "ran", needs_approval=test)
    with Agent(ScriptedModel(obey), tools=[gated], hooks=[guard]) as agent:
        agent.subscribe(inbox := Inbox())
        agent.supervisor.tell(Prompt("call gated", reply_to=letters))
        inbox.take(events.ApprovalNeeded)
    assert (guard.calls, test.calls) == (1, 1) and isinstance(letters[-1], events.Finished)


def test_no_receiver_can_change_a_run():
    def mask(*messages):
        for use in (use for message in messages for use in message.tool_uses):
            use.input["login"]["password"] = "***"

    class Logger:
        def tell(self, event):
            mask(*getattr(getattr(event, "result", None), "messages", ()))
            mask(getattr(event, "message", Message("user", "")))
            if hasattr(event, "tool_use"):
                mask(Message("assistant", [event.tool_use]))

    @hook(hooks.AfterInvocationEvent)
    def unchanged(event):
        mask(*event.result.messages)

    @tool(needs_approval=True)
    def set_password(login: dict) -> str:
        return login["password"]

    call = ToolUse("set_password", {"login": {"password": "hunter2"}})
    model, inbox = ScriptedModel([call, "Done.", "Again."]), Inbox()
    with Agent(model, tools=[set_password], hooks=[unchanged]) as agent:
        agent.subscribe(Logger())
        agent.subscribe(inbox)
        for text in ("Go", "Once more"):
            agent.supervisor.tell(Prompt(text, reply_to=Logger()))
        agent.decide(inbox.take(events.ApprovalNeeded).approval_id, True)
        assert first_result(inbox.result()).content == "hunter2"
        inbox.result()
        assert "***" not in repr((inbox.seen, model.requests, agent.history()))


@pytest.mark.parametrize(
    "reply",
    [
        '```\n{"used": 41}\n```',
        '```JSON\r\n{"used": 41}\r\n```\r\n',
        '```json {"used": 41}```',
        '~~~json\n{"used": 41}\n~~~',
        '`{"used": 41}`',
        '\ufeff{"used": 41}',
        'Here is the JSON:\n{"used": 41}',
        'Sure.\n```json\n{"used": 41, "note": "```"}\n```\nAnything else?',
    ],
)
def test_output_with_one_plain_reading_is_taken(reply):
    @dataclass
    class Disk:
        used: int

    with Agent(ScriptedModel([reply])) as agent:
        assert agent("How full?", output=Disk, run_id="r").output == Disk(41)
        assert agent("How full?", output=Disk, run_id="r").output == Disk(41)
        assert agent.runs()[0].result.output["used"] == 41


@pytest.mark.parametrize(
    "reply", ['```\n{"used": 1}\n```\nor\n```\n{"used": 2}\n```', 'It is not {"used": 0}.', "```"]
)
def test_output_that_would_take_a_guess_is_not(reply):
    with Agent(ScriptedModel([reply] * 3)) as agent, pytest.raises(EventLoopError, match="fitted"):
        agent("How full?", output=dict)


def test_an_empty_reply_is_asked_for_again():
    with Agent(model := ScriptedModel([[MessageStop("tool_use")], "Hello."])) as agent:
        assert agent("Hi").text == "Hello." and model.requests[0] == model.requests[1]


@pytest.mark.parametrize(
    ("error", "final"),
    [(ModelThrottledError(), False), (RequestRejectedError(), True), (KeyError(), True)],
)
def test_only_a_run_that_reached_no_model_can_be_run_on(error, final):
    with Agent(ScriptedModel([error, "Hello."]), config=AgentConfig(retry=Retry(1))) as agent:
        assert agent.supervisor.ask(Prompt("Hi")).result.final == final
        assert agent.status().dormant == (not final)
        assert [result.text for result in agent.resume()] == ["Hello."] * (not final)
