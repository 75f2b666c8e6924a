"""Schedules, late results, sub-agents and the rest, met in one run."""

import json

import pytest

from loopl_actors import (
    Agent,
    AgentConfig,
    BusyError,
    Prompt,
    SummarizingConversationManager,
    ToolUse,
    events,
    sub_agent,
    tool,
)
from loopl_actors.cycle import parking
from loopl_actors.testing import ScriptedModel, VirtualClock
from tests.soak.kit import Inbox, until, until_parked
from tests.support.hosts import BUILDER, build
from tests.support.pictures import picture

PICTURE = picture()


def delegated(name, task):
    return f"call {name} {json.dumps({'task': task})}"


def other() -> None:
    """Do some other job, which has a description that is long enough to take up room, so that a
    hundred such tools are far too many to be shown to the model at once."""


@pytest.mark.parametrize("woken_by", ["resume", "the next tick"])
@pytest.mark.parametrize("delivered", ["while suspended", "after waking"])
def test_a_ticks_sub_agent_defers_a_call_over_a_restart(start, store, inbox, woken_by, delivered):
    def daemon(now):
        (clock := VirtualClock()).set_time(now)
        agent = start(tools=[BUILDER], store=store, clock=clock)
        agent.subscribe(inbox)
        agent.schedule('call helper {"task": "call build"}', every=100, context="ops")
        return agent, clock

    agent, clock = daemon(0)
    clock.advance(100)
    needed = inbox.take(events.ResultNeeded)
    until_parked(agent)
    with pytest.raises(BusyError):
        agent.forget("default")
    agent.shutdown(drain=3600)

    agent, clock = daemon(150)
    agent.subscribe(top := Inbox(), "default")
    if delivered == "while suspended":
        assert agent.deliver(needed.tool_use_id, "green") == "applied"
    agent.resume(wait=False) if woken_by == "resume" else clock.advance(50)
    if delivered == "after waking":
        assert inbox.take(events.ResultNeeded) == needed
        until_parked(agent)
        assert agent.deliver(needed.tool_use_id, "green") == "applied"
    assert top.result().text == "green" and needed.context == "ops"
    assert agent.state(needed.conversation) == {"builds": 1}
    assert [run.state for run in agent.runs()] == ["finished"] * 2
    assert agent.status().dormant == 0
    agent.forget("default")
    assert (agent.schedules(), agent.deliver(needed.tool_use_id, "red")) == ([], "unknown")


def test_the_model_cannot_tell_that_a_run_was_parked(start, monkeypatch):
    """The run has a named model, an image, state, tools that it found, and steering."""

    def requests(parks):
        seen, inbox = [], Inbox()

        def script(request):
            texts = [message.text for message in request.messages]
            images = [image.data for message in request.messages for image in message.images]
            seen.append((texts, images, [spec.name for spec in request.tools]))
            return ToolUse("build", {}) if len(seen) < 3 else "Done."

        others = [tool(other, name=f"t{n}") for n in range(99)]
        strong = ScriptedModel(script)
        strong.vision = True
        agent = start(tools=[*others, build], models={"strong": strong})
        options = {"model": "strong", "reply_to": inbox}
        agent.supervisor.tell(Prompt("Start a build.", images=[PICTURE], **options))
        for text in "Build it again.", "Then stop.":
            needed = inbox.take(events.ResultNeeded)
            agent.supervisor.tell(Prompt(text, if_busy="steer", **options))
            if parks:
                until_parked(agent)
            assert agent.deliver(needed.tool_use_id, "green") == "applied"
        assert [inbox.result().text for _ in range(3)] == ["Done."] * 3
        assert agent.state() == {"builds": 2}
        return seen

    parked = requests(parks=True)
    monkeypatch.setattr(parking, "can_pack", lambda conversation: False)
    assert parked == requests(parks=False)
    texts, images, tools = parked[-1]
    assert "Then stop." in texts and images == [PICTURE.data] and len(tools) < 99


@pytest.mark.parametrize("follows", [["default"], [None], ["default", None]])
def test_whoever_follows_a_schedule_hears_its_sub_agents_questions_once(start, inbox, follows):
    inner = sub_agent("inner", "Help.", tools=[tool(build.handler, needs_approval=True)])
    agent = start(tools=[sub_agent("outer", "Help.", tools=[inner])])
    agent.subscribe(stranger := Inbox(), "another")
    for conversation in follows:
        agent.subscribe(inbox, conversation)
    agent.schedule(delegated("outer", delegated("inner", "call build")), at=0)
    assert agent.decide(inbox.take(events.ApprovalNeeded).approval_id, True) == "applied"
    needed = inbox.take(events.ResultNeeded)
    until_parked(agent)
    assert agent.deliver(needed.tool_use_id, "green") == "applied"
    while inbox.take(events.Terminal).parent:
        pass
    assert len(inbox.all(events.ApprovalNeeded | events.ResultNeeded)) == 2
    assert [e.result.content for e in inbox.all(events.ToolFinished)] == ["green"] * 3
    assert not stranger.seen


def test_a_summary_takes_the_place_of_images_though_it_has_more_text(start):
    summary, shown = "They showed some photos. " * 20, []

    def script(request):
        if request.conversation.endswith("/summary"):
            assert "An image is left out" in request.messages[0].text
            return summary
        shown.append(sum(len(message.images) for message in request.messages))
        return "Nice."

    config = AgentConfig(conversation_manager=SummarizingConversationManager())
    agent = start(ScriptedModel(script), config=config)
    photo = picture(size=(1500, 1000))  # 2,000 tokens, so three of them fill the window.
    for _ in range(8):
        agent("See.", images=[photo])
    assert max(shown) == 3 and summary.strip() in agent.messages()[0].text
    assert sum(len(message.images) for message in agent.history()) == 8


@pytest.mark.parametrize("delivered", ["at once", "after the takeover"])
@pytest.mark.parametrize("ending", ["is killed", "shuts down"])
def test_a_ticks_sub_agent_defers_a_call_over_a_failover(
    postgres_url, start, host, inbox, ending, delivered
):
    """Further ticks come all the while, and are skipped."""
    first = host("ticking_replica", postgres_url)
    call = first.stdout.readline().strip()
    second = start(tools=[BUILDER], store=postgres_url)
    with Agent.connect(postgres_url) as client:
        client.subscribe(inbox, "default")
        second.resume(wait=False)
        first.kill() if ending == "is killed" else first.terminate()
        if delivered == "after the takeover":
            assert inbox.take(events.ResultNeeded).tool_use_id == call
        assert second.deliver(call, ["green", PICTURE]) == "applied"
        tick, child = until(lambda: (runs := client.runs()[:2])[0].result and runs)
        assert tick.result.text == "green" and child.parent.run_id == tick.run_id
        assert client.state(child.conversation) == {"builds": 1}
        (image,) = client.history(child.conversation)[2].images
        assert client.image(image).data == PICTURE.data
        until(lambda: [each for each in client.pending() if each.tool_use_id != call])
