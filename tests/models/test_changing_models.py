"""A conversation moves between models, and what one signed or thought never reaches another."""

import contextlib
import json
import re

import pytest

from loopl_actors import Agent, Message, RequestRejectedError, ToolResult, ToolUse
from tests.models.test_remote_models import HI, drain, error, piece
from tests.support.mock_api import WIRES, MockAPI, OpenAI

FOREIGN_CALL = Message("assistant", [ToolUse("f", {}, "c")]), Message("user", [ToolResult("c", "")])


def f():
    return "green"


@pytest.fixture
def other():
    with contextlib.closing(MockAPI()) as other:
        yield other


@pytest.mark.parametrize("first", WIRES)
@pytest.mark.parametrize("second", WIRES)
def test_there_and_back(first, second, api, other, store):
    api.replies += [first.call("f", {}, thought="secret"), first.say("a"), first.say("c")]
    other.replies.append(second.say("b"))
    for model in (first.model(api), second.model(other), first.model(api)):
        with Agent(model, tools=[f], store=store) as agent:
            agent("go")
    there, back = json.dumps(other.bodies[0]), json.dumps(api.bodies[-1])
    assert not re.search("secret|seal|call_1|fc_1|msg_1|@", there)
    call, result = re.findall(r'"(?:id|call_id|tool_call_id|tool_use_id)": "(.*?)"', there)
    assert call == result and re.fullmatch("[a-z0-9]{9}", call) and "green" in there
    assert "secret" in back and back.count('"call_1"') == 2 and "@" not in back


def test_two_models_at_one_server_do_not_share_opaque_fields(api, store):
    signed = {"tool_calls": [{"index": 0, "extra_content": {"thought_signature": "seal"}}]}
    details = {"reasoning_details": [{"type": "reasoning.encrypted", "data": "seal"}]}
    api.replies += [OpenAI.chunks(details, piece(0, "{}", "f", "1"), signed)]
    api.replies += [OpenAI.say("ok")] * 2
    for name in ("m", "n"):
        model = type(OpenAI.model(api))(name, base_url=f"{api.url}/v1")
        with Agent(model, tools=[f], store=store) as agent:
            agent("go")
    assert [json.dumps(body).count("seal") for body in api.bodies] == [0, 2, 0]


@pytest.mark.parametrize(
    ("words", "stand_in"),
    [
        ("Function call is missing a thought_signature in functionCall parts.", "skip_thought"),
        ("The `reasoning_content` in the thinking mode must be passed back.", 'ing_content": ""'),
    ],
    ids=["gemini", "deepseek"],
)
def test_a_server_that_wants_its_own_field_on_every_call_gets_a_stand_in(api, words, stand_in):
    api.replies += [error(400, words), OpenAI.say("ok"), OpenAI.say("ok"), error(400, words)]
    model = OpenAI.model(api)
    for _ in range(2):
        drain(model, HI, *FOREIGN_CALL)
    with pytest.raises(RequestRejectedError):
        drain(model, HI, *FOREIGN_CALL)
    assert [stand_in in json.dumps(body) for body in api.bodies] == [False, True, True, True]
