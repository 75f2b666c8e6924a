"""Images in prompts and results: what models, hooks and the store get, and what is erased."""

import asyncio
import contextlib
import sqlite3
import sys
from pathlib import Path

import pytest
from msgspec.structs import replace

from loopl_actors import (
    Agent,
    AgentConfig,
    Deferred,
    EventLoopError,
    FallbackModel,
    Image,
    Limits,
    MCPTools,
    Message,
    ModelUnavailableError,
    Prompt,
    RefusedError,
    TextBlock,
    ToolResult,
    ToolUse,
    Usage,
    events,
    hook,
    hooks,
)
from loopl_actors.protocol import vision
from loopl_actors.storage import images as stored_images
from loopl_actors.testing import RecordingAgent, ScriptedModel, replay
from tests.support import lookups
from tests.support.helpers import call_then_echo, results
from tests.support.pictures import BLUE, RED, look, noise, picture, saved

LOOK = ToolUse("look")


def blind(script):
    model = ScriptedModel(script)
    model.vision = False
    return model


def shown(request):
    return [image.data for image in vision.images_in(request.messages)]


def stored(store):
    with contextlib.closing(sqlite3.connect(store)) as db:
        return {image for (image,) in db.execute("SELECT id FROM images")}


def on_disk(store, image):
    return image.data[200:300] in lookups.on_disk(store)


def test_only_the_model_gets_the_bytes_and_also_after_a_restart(store):
    seen, model = [], ScriptedModel([LOOK, "Red, then blue.", "As before."])
    watch = hook(hooks.BeforeModelCallEvent)(lambda event: seen.extend(event.messages))
    with Agent(model, tools=[look], hooks=[watch], store=store) as agent:
        told = list(agent.stream("What is this?", images=[RED]))
    with Agent(model, store=store) as agent:
        asyncio.run(agent.invoke_async("And now?", images=[RED]))
        first, _, answered, *_ = agent.history()
        assert agent.image(first.images[0]).data == agent.image(RED.id).data == RED.data
    assert [shown(request) for request in model.requests] == [
        [RED.data],
        [RED.data, BLUE.data],
        [RED.data, BLUE.data, RED.data],
    ]
    assert first.content == (RED, TextBlock("What is this?"))
    assert answered.content == (ToolResult(LOOK.id, "The screen.", images=[BLUE]),)
    seen += [*told[-1].result.messages, *(e.message for e in told if hasattr(e, "message"))]
    seen += [Message("user", [e.result]) for e in told if isinstance(e, events.ToolFinished)]
    assert {image.data for image in vision.images_in(seen)} == {None}
    assert stored(store) == {RED.id, BLUE.id}


@pytest.mark.parametrize(
    ("value", "content", "images"),
    [
        (RED, "", [RED]),
        ((RED, BLUE), "", [RED, BLUE]),
        ([RED, {"n": 1}], '{"n":1}', [RED]),
        (["Before:", RED, "After:", BLUE], "Before:\n[image 1]\nAfter:\n[image 2]", [RED, BLUE]),
        (ToolResult("", "It broke.", "error", [RED]), "It broke.", [RED]),
        ([RED] * 3, "\n[Only the first 2 of 3 images are shown.]", [RED] * 2),
        ({"a": RED}, '{"a":"[an image, which is shown only if a tool returns it alone', []),
    ],
)
def test_what_a_tool_may_return(start, value, content, images):
    def look():
        return value

    config = AgentConfig(limits=Limits(max_images=2))
    agent = start(ScriptedModel([LOOK, "Seen."]), tools=[look], config=config)
    (result,) = results(agent("Look.").messages)
    assert result.content.startswith(content) and bool(content) == bool(result.content)
    assert list(result.images) == images
    with pytest.raises(EventLoopError, match="max_images is 2"):
        agent("Look.", images=[RED] * 3)


def test_an_mcp_server_shows_an_image(start, tmp_path):
    (path := tmp_path / "red.png").write_bytes(RED.data)
    script = Path(__file__).parents[1] / "tools/sdk_mcp_server.py"
    server = {"command": sys.executable, "args": [str(script), str(tmp_path / "journal")]}
    model = ScriptedModel([ToolUse("show", {"path": str(path)}), "Red."])
    with MCPTools({"mcpServers": {"mock": server}}) as tools:
        (result,) = results(start(model, tools=tools)("Show it.").messages)
    assert (result.content, shown(model.requests[1])) == ("Here it is.", [RED.data])


def test_a_model_that_cannot_see_refuses_a_prompt_and_reads_notes(start):
    model, seeing = blind([LOOK, "No idea."]), ScriptedModel(["Red.", "Blue."])
    agent = start(model, models={"seeing": seeing}, tools=[look])
    with pytest.raises(EventLoopError, match="cannot see images") as refused:
        agent("What is this?", images=[RED])
    assert refused.value.result.reason == "no_vision" and agent.history() == []
    agent("What is this?", images=[RED], model="seeing")
    agent("Look.")
    first, *_, last = model.requests[-1].messages
    assert first.text == f"{vision.UNSEEN}\nWhat is this?" and not shown(model.requests[-1])
    assert last.tool_results[0].content == f"The screen.\n{vision.UNSEEN}"
    agent("And you?", model="seeing")
    assert shown(seeing.requests[-1]) == [RED.data, BLUE.data]


def test_a_fallback_that_cannot_see_leaves_a_prompt_with_an_image_for_the_first(start):
    first = ScriptedModel([ModelUnavailableError("down"), "Red.", ModelUnavailableError("down")])
    agent = start(FallbackModel(first, second := blind(["Hello."]), cooldown=0))
    with pytest.raises(EventLoopError, match="cannot see") as failed:
        agent("What is this?", images=[RED])
    assert not failed.value.result.final and agent.resume()[0].text == "Red."
    assert agent("Say hello.").text == "Hello." and not shown(second.requests[0])


def test_a_queued_prompt_and_a_finished_call_keep_their_images_over_a_restart(store, inbox, stuck):
    model = ScriptedModel([[LOOK, ToolUse("stuck")], "One.", "Two."])
    with Agent(model, tools=[look, stuck], store=store) as agent:
        agent.supervisor.tell(Prompt("Look.", reply_to=inbox))
        inbox.take(events.ToolFinished)
        agent.supervisor.tell(Prompt("And this?", reply_to=inbox, images=[RED]))
        inbox.take(events.Accepted)
    with Agent(model, store=store) as agent:
        assert [result.text for result in agent.resume()] == ["One.", "Two."]
    assert shown(model.requests[-1]) == [BLUE.data, RED.data]


def test_a_prompt_steers_with_an_image(start, inbox, hang, stuck):
    agent = start(model := ScriptedModel([ToolUse("stuck"), "Seen."]), tools=[stuck])
    agent.supervisor.tell(Prompt("Wait.", reply_to=inbox, images=[BLUE]))
    inbox.take(events.ToolStarted)
    agent.supervisor.tell(Prompt("Also this.", reply_to=inbox, images=[RED], if_busy="steer"))
    inbox.take(events.Accepted)
    hang.release()
    inbox.take(events.Finished)
    assert shown(model.requests[-1]) == [BLUE.data, RED.data]


def test_forget_erases_an_image_with_the_last_conversation_that_has_it(start, store):
    own, shared = Image(saved(noise(1))), Image(saved(noise(2)))
    agent = start(model := ScriptedModel(["Seen."] * 3), store=store)
    agent("Two.", images=[own, shared], conversation="a")
    agent("One.", images=[shared], conversation="b")
    agent.replace_messages("copy", agent.messages("b"))
    agent.forget("a", "b")
    assert not on_disk(store, own) and on_disk(store, shared)
    agent("Again.", conversation="copy")
    assert shown(model.requests[-1]) == [shared.data]
    agent.forget("copy")
    assert not on_disk(store, shared) and not stored(store)
    with pytest.raises(RefusedError, match="no image"):
        agent.image(shared)


def test_what_hooks_take_out_is_not_kept(start, store):
    green, grey = picture("green"), picture("grey")

    @hook(hooks.BeforeInvocationEvent)
    def swap_the_prompts(event):
        assert agent.image(event.messages[0].images[0]).data == RED.data
        event.messages = [Message("user", [green, TextBlock("Look.")])]

    @hook(hooks.AfterToolCallEvent)
    def swap_the_tools(event):
        assert event.result.images[0].data == BLUE.data
        event.result = replace(event.result, images=[grey])

    model = ScriptedModel([LOOK, "Seen."])
    agent = start(model, tools=[look], hooks=[swap_the_prompts, swap_the_tools], store=store)
    agent("Look.", images=[RED])
    assert shown(model.requests[-1]) == [green.data, grey.data]
    assert stored(store) == {green.id, grey.id}


def test_a_hook_sees_a_delivered_image_and_can_keep_it_out(start, store, inbox):
    def render() -> Deferred:
        """Draw it later."""
        return Deferred(timeout=600)

    @hook(hooks.AfterToolCallEvent)
    def only_blue(event):
        kept = [image for image in event.result.images if image.data == BLUE.data]
        event.result = replace(event.result, images=kept)

    model = ScriptedModel([ToolUse("render"), "Seen."])
    agent = start(model, tools=[render], hooks=[only_blue], store=store)
    agent.supervisor.tell(Prompt("Draw.", reply_to=inbox))
    agent.deliver(inbox.take(events.ResultNeeded).tool_use.id, [RED, BLUE])
    inbox.take(events.Finished)
    assert stored(store) == {BLUE.id} and shown(model.requests[-1]) == [BLUE.data]


def test_a_cycle_reads_only_the_images_that_it_sends(start, store, monkeypatch):
    read, sent, real = [], [], stored_images.read
    monkeypatch.setattr(stored_images, "read", lambda db, ids: read.append(ids) or real(db, ids))

    def look():
        return Image(saved(noise(len(sent), (8, 8))))

    def script(request):
        sent.append(len(shown(request)))
        return ToolUse("look", {}) if len(sent) <= 200 else "Done."

    config = AgentConfig(loop_detector=None)
    agent = start(ScriptedModel(script, 2048), tools=[look], store=store, config=config)
    assert agent("Watch the screen.").text == "Done."
    assert len(stored(store)) == 200 and min(sent[1:]) >= 1 and max(sent) * 256 < 2048
    assert [len(ids) for ids in read] == sent[1:]


def test_a_result_with_more_images_than_fit_keeps_the_first(start):
    def look():
        return [picture((n, 0, 0)) for n in range(30)]

    start(model := ScriptedModel([LOOK, "Seen."], 2048), tools=[look])("Look.")
    (result,) = model.requests[-1].messages[-1].tool_results
    assert result.images[0] == picture((0, 0, 0)) and 1 < len(result.images) * 256 < 2048
    assert "left out" in result.content


def test_an_image_that_costs_more_than_expected_does_not_spoil_the_estimate_for_text(start):
    seen = []
    watch = hook(hooks.BeforeModelCallEvent)(lambda e: seen.append(e.projected_input_tokens))
    turns = [["A", Usage(20, 1)], ["B", Usage(3000, 1)], "C"]
    agent = start(ScriptedModel(turns), hooks=[watch])
    for text, images in [("Hi", None), ("word " * 400, [RED]), ("word " * 400, None)]:
        agent(text, images=images)
    assert 3400 < seen[-1] < 3800


@pytest.mark.parametrize("sees", [True, False])
def test_a_recording_keeps_sizes_and_replays(tmp_path, sees):
    model = (ScriptedModel if sees else blind)(call_then_echo(LOOK))
    models = {"seeing": ScriptedModel(["Red."])}
    with RecordingAgent(path := tmp_path / "run.yaml", model, models=models, tools=[look]) as agent:
        agent("What is this?", images=[picture(size=(30, 20))], model="seeing")
        agent("Look.")
    text = path.read_text()
    assert "30x20" in text and "64x48" in text and "model: seeing" in text and "#" not in text
    assert replay(path).passed and replay(path, tools=[look]).passed
