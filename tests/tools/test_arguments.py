"""Arguments that have one plain reading, and declarations that must mean what they say."""

from dataclasses import dataclass
from typing import Annotated, Literal

import annotated_types
import msgspec
import pydantic
import pytest
from pydantic import Field

from loopl_actors import Agent, Tool, ToolUse, hook, hooks, tool
from loopl_actors.testing import ScriptedModel
from tests.actors.test_tool_calls import run

REFUSED = object()


@dataclass
class Page:
    size: int = 10


class Query(pydantic.BaseModel):
    size: int = 10


def received(offered, arguments):
    """What a handler that returns the `repr` of its argument was given."""
    (result,) = run([offered], ToolUse(offered.name, arguments))
    return result.content if result.status == "success" else REFUSED


def taking(kind, *default):
    def take(value):
        return repr(value)

    take.__annotations__["value"], take.__defaults__ = kind, default
    return tool(take)


@pytest.mark.parametrize("raw", [False, True], ids=["@tool", "Tool"])
@pytest.mark.parametrize(
    ("kind", "default", "given", "expected"),
    [
        (int, [10], None, 10),
        (int, [10], "null", 10),
        (str, ["a"], None, "a"),
        (int | None, [10], None, None),
        (int, [], None, REFUSED),
        (int, [], "25", 25),
        (int, [], " 25 ", 25),
        (int, [], 25.0, 25),
        (int, [], "2.5", REFUSED),
        (int, [], True, REFUSED),
        (float, [], "-2.5", -2.5),
        (float, [], "NaN", REFUSED),
        (float, [], "1e999", REFUSED),
        (bool, [], "True", True),
        (bool, [], 0, False),
        (bool, [], "maybe", REFUSED),
        (Literal[1, 2], [], "2", 2),
        (list[int], [], '["1", 2]', [1, 2]),
        (dict[str, int], [], {"a": "1"}, {"a": 1}),
        (str, [], "25", "25"),
        (str, [], 25, REFUSED),
        (str, [], "[1]", "[1]"),
        (int | str, [], "25", "25"),
        (str | None, [None], "null", "null"),
        (list[str], [], '["007"]', ["007"]),
    ],
)
def test_an_argument_with_one_plain_reading_gets_it(raw, kind, default, given, expected):
    offered = taking(kind, *default)
    if raw:
        offered = Tool("take", "", offered.input_schema, lambda value: repr(value))
    assert received(offered, {"value": given}) == (
        REFUSED if expected is REFUSED else repr(expected)
    )


@pytest.mark.parametrize("kind", [Page, Query])
def test_nested_arguments_are_read_alike(kind):
    given = {"value": [{"size": None}, '{"size": "5"}']}
    assert received(taking(list[kind]), given) == repr([kind(), kind(size=5)])


def test_a_string_beside_a_quoted_number_stays_a_string():
    def find(code: str | None, limit: int):
        return [code, limit]

    assert received(tool(find), {"code": "null", "limit": "5"}) == '["null",5]'


def test_references_and_choices_of_a_raw_schema_are_followed():
    by_id = {"properties": {"id": {"$ref": "#/$defs/id"}}, "required": ["id"]}
    schema = {"anyOf": [by_id, {"required": ["name"]}], "$defs": {"id": {"type": "integer"}}}
    find = Tool("find", "", schema, lambda **given: given)
    assert received(find, {"id": "7"}) == '{"id":7}'
    assert received(find, {"id": "7", "name": "x"}) == '{"id":"7","name":"x"}'


def test_a_hook_sees_the_arguments_that_the_tool_will_get():
    @hook(hooks.BeforeToolCallEvent)
    def guard(event):
        event.cancel_tool = any(path == "/etc" for path in event.tool_use.input["value"])

    model = ScriptedModel([ToolUse("take", {"value": '["/etc"]'}), "ok"])
    with Agent(model, tools=[taking(list[str])], hooks=[guard]) as agent:
        assert agent("Go").messages[2].tool_results[0].content == "Not run: it was denied."


def test_a_default_in_a_field_makes_its_parameter_optional():
    def search(
        limit: Annotated[int, Field(default=7, ge=1)],
        seen: Annotated[list[int], Field(default_factory=list)],
        page: Annotated[int, Field(default=1)] = 2,
    ):
        seen.append(limit)
        return [seen, page]

    offered = tool(search)
    assert not offered.input_schema.get("required")
    assert offered.input_schema["properties"]["limit"]["default"] == 7
    calls = [{}, {"limit": None}, {"limit": 0}]
    assert [received(offered, call) for call in calls] == ["[[7],2]", "[[7],2]", REFUSED]


@dataclass
class Order:
    count: Annotated[int, Field(ge=1)]
    note: Annotated[str, Field(default="none")]


@pytest.mark.parametrize(
    ("kind", "good", "expected", "bad"),
    [
        (Annotated[str, Field(pattern=r"^\p{L}+$")], "Åse", "Åse", "Åse1"),
        (Annotated[str, Field(pattern=r"^(?!x)")], "a", "a", "x"),
        (Annotated[str, pydantic.StringConstraints(to_lower=True)], "A", "a", 1),
        (Annotated[int, annotated_types.Predicate(lambda n: n % 2)], 1, 1, 2),
        (Annotated[int, pydantic.AfterValidator(abs)] | None, -1, 1, "x"),
        (list[Order], [{"count": 1}], [Order(1, "none")], [{"count": 0}]),
    ],
)
def test_every_constraint_that_is_declared_is_applied(kind, good, expected, bad):
    assert received(taking(kind), {"value": good}) == repr(expected)
    assert received(taking(kind), {"value": bad}) is REFUSED


def test_a_constraint_that_nothing_can_apply_is_refused():
    class Limited(msgspec.Struct):
        count: Annotated[int, Field(ge=1)]

    with pytest.raises(TypeError, match="Pydantic model"):
        taking(Limited)


def test_patterns_know_unicode_classes():
    letters = r"^\p{L}+$"
    schema = {
        "$schema": "http://json-schema.org/draft-07/schema#",
        "patternProperties": {letters: {"type": "string", "pattern": letters}},
        "additionalProperties": False,
    }
    greet = Tool("greet", "", schema, lambda **names: names)
    assert received(greet, {"på": "Åse"}) == '{"på":"Åse"}'
    assert [received(greet, bad) for bad in ({"på": "1"}, {"1": "Åse"})] == [REFUSED] * 2
