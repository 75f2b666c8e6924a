"""Each API gets images in its own form, as its SDK's types describe that."""

import pydantic
import pytest
from anthropic.types import ImageBlockParam
from openai.types.chat import ChatCompletionContentPartImageParam
from openai.types.responses import ResponseInputImageParam

from loopl_actors import EventLoopError
from loopl_actors.protocol.vision import UNSEEN
from tests.cli.harness import loopl
from tests.support.mock_api import WIRES, Anthropic, Ollama, OpenAI, Refusal, Responses
from tests.support.pictures import BLUE, RED, look


def typed(kind, value):
    assert pydantic.TypeAdapter(kind).validate_python(value) == value
    return value


def sent(wire, api, start):
    api.replies += [wire.call("look", {}), wire.say("Seen.")]
    start(wire.model(api), tools=[look])("What is this?", images=[RED])
    return api.bodies[-1]


def test_anthropic(api, start):
    def part(image):
        source = {"type": "base64", "media_type": "image/png", "data": image.base64}
        return typed(ImageBlockParam, {"type": "image", "source": source})

    asked, _, answered = sent(Anthropic, api, start)["messages"]
    assert asked["content"] == [part(RED), {"type": "text", "text": "What is this?"}]
    assert answered["content"][0]["content"] == [
        {"type": "text", "text": "The screen."},
        part(BLUE),
    ]


def test_responses(api, start):
    def part(image):
        fields = {"type": "input_image", "image_url": image.data_url, "detail": "auto"}
        return typed(ResponseInputImageParam, fields)

    image, text, _, answered = sent(Responses, api, start)["input"]
    assert (image["content"], text["content"]) == ([part(RED)], "What is this?")
    assert answered["output"] == [{"type": "input_text", "text": "The screen."}, part(BLUE)]


def test_chat_completions(api, start):
    def part(image):
        fields = {
            "type": "image_url",
            "image_url": {"url": f"data:image/png;base64,{image.base64}"},
        }
        return typed(ChatCompletionContentPartImageParam, fields)

    asked, _, answered, after = sent(OpenAI, api, start)["messages"]
    assert asked == {
        "role": "user",
        "content": [part(RED), {"type": "text", "text": "What is this?"}],
    }
    assert answered == {"role": "tool", "tool_call_id": "call_1", "content": "The screen."}
    label, image = after["content"]
    assert after["role"] == "user" and "call_1" in label["text"] and image == part(BLUE)


def test_ollama(api, start):
    asked, _, answered = sent(Ollama, api, start)["messages"]
    assert (asked["images"], answered["images"]) == ([RED.base64], [BLUE.base64])


REFUSALS = [
    Refusal(500, {"error": {"message": "image input is not supported - hint: provide the mmproj"}}),
    Refusal(400, {"error": {"message": "m is not a multimodal model"}}),
    Refusal(400, {"error": {"message": "image_url is only supported by certain models."}}),
    Refusal(404, {"error": {"message": "No endpoints found that support image input"}}),
]


@pytest.mark.parametrize(("wire", "refusal"), [*zip(WIRES, REFUSALS, strict=True)])
def test_a_server_that_refuses_images_is_sent_notes_from_then_on(wire, refusal, api, start):
    api.replies += [wire.call("look", {}), refusal, wire.say("No idea."), wire.say("Hello.")]
    agent = start(wire.model(api), tools=[look])
    assert (agent("Look.").text, agent("Hello.").text) == ("No idea.", "Hello.")
    assert all(UNSEEN in str(body) and BLUE.base64 not in str(body) for body in api.bodies[2:])


def test_a_prompt_that_the_server_cannot_see_leaves_the_window(api, start):
    api.replies += [OpenAI.say("Hello."), REFUSALS[0]]
    agent = start(OpenAI.model(api))
    agent("Hello.")
    with pytest.raises(EventLoopError, match="cannot see images") as refused:
        agent("What is this?", images=[RED])
    assert refused.value.result.final and len(agent.messages()) == 2 == len(api.bodies)


def test_ollama_says_beforehand_that_a_model_cannot_see(api, start):
    api.pages["/api/show"] = {"model_info": {}, "capabilities": ["completion"]}
    with pytest.raises(EventLoopError, match="cannot see images"):
        start(Ollama.model(api))("What is this?", images=[RED])
    assert api.bodies == []


def test_the_command_takes_images(api, tmp_path):
    (path := tmp_path / "red.png").write_bytes(RED.data)
    api.replies.append(OpenAI.say("Red."))
    flags = ["--model", "openai:m", "--base-url", f"{api.url}/v1", "--store", str(tmp_path / "db")]
    assert loopl("run", "What is this?", "--image", str(path), *flags).stdout == "Red.\n"
    assert RED.base64 in str(api.bodies[0])
    assert "user: [image, 64x48]" in loopl("history", "default", *flags[-2:]).stdout
    wrong = loopl("run", "What is this?", "--image", __file__, *flags)
    assert wrong.returncode == 2 and "is not an image" in wrong.stderr
