import enum
import functools
import shutil
import threading
from dataclasses import dataclass
from datetime import date, datetime
from pathlib import Path
from typing import Annotated, Literal, TypedDict

import jsonschema
import msgspec
import pydantic
import pytest

from loopl_actors import (
    Agent,
    AgentConfig,
    Limits,
    Prompt,
    Tool,
    ToolContext,
    ToolResult,
    ToolUse,
    calculator,
    current_time,
    tool,
)
from loopl_actors.testing import ScriptedModel
from tests.support.helpers import results


def run(tools, *uses):
    with Agent(ScriptedModel([list(uses), "ok"]), tools=tools) as agent:
        return results(agent("Go").messages)


class Colour(enum.Enum):
    RED = "red"


@dataclass
class Cat:
    name: str


@dataclass
class Dog:
    name: str
    tricks: int = 0


class Tree(msgspec.Struct):
    children: list["Tree"]


class Row(TypedDict):
    n: int


class Node(pydantic.BaseModel):
    colour: Colour
    next: "Node | None" = None


class Leaf(pydantic.BaseModel):
    weight: float


@pytest.mark.parametrize(
    ("kind", "given", "expected", "bad"),
    [
        (int, 7, 7, "seven"),
        (float, 1, 1.0, "nan"),
        (list[float], [1.5], [1.5], ["inf"]),
        (int | None, None, None, 1.5),
        (Literal["a", "b"], "a", "a", "c"),
        (Colour, "red", Colour.RED, "blue"),
        (date, "2030-01-02", date(2030, 1, 2), "soon"),
        (datetime, "2030-01-02T03:04:00", datetime(2030, 1, 2, 3, 4), "20300102"),
        (list[datetime], [], [], [2030]),
        (dict[Colour, int], {"red": 1}, {Colour.RED: 1}, {"blue": 1}),
        (Annotated[int | None, pydantic.Field(ge=1)], 1, 1, 0),
        (Annotated[None | int | float, msgspec.Meta(ge=1)], 1.5, 1.5, 0),  # noqa: RUF036
        (Path, "a/b", Path("a/b"), 5),
        (Annotated[int, msgspec.Meta(gt=0)], 1, 1, 0),
        (Annotated[int, pydantic.Field(le=10)], 1, 1, 99),
        (Path | str, "a//b", "a//b", 1),
        (list[int] | list[str], ["1"], ["1"], [[]]),
        (tuple[int, ...], [1], (1,), 1),
        (dict[str, int], {"a": 1}, {"a": 1}, {"a": []}),
        (Cat, {"name": "x"}, Cat("x"), {}),
        (Cat | Dog, {"name": "x", "tricks": 2}, Dog("x", 2), {}),
        (list[Cat | Dog] | None, [{"name": "x"}], [Cat("x")], [1]),
        (Tree, {"children": [{"children": []}]}, Tree([Tree([])]), {"children": [1]}),
        (Row, {"n": 1}, {"n": 1}, {}),
        (
            list[Node],
            [{"colour": "red", "next": {"colour": "red"}}],
            [Node(colour="red", next=Node(colour="red"))],
            [{"colour": "blue"}],
        ),
        (Node | Leaf, {"weight": 1}, Leaf(weight=1), {}),
        (Leaf | None, None, None, {}),
    ],
)
def test_types_are_described_converted_and_checked(kind, given, expected, bad):
    got = []

    def take(value):
        got.append(value)
        return value

    take.__annotations__["value"] = kind
    jsonschema.validate({"value": given}, tool(take).input_schema)
    good, refused = run([take], ToolUse("take", {"value": given}), ToolUse("take", {"value": bad}))
    assert got == [expected] and type(got[0]) is type(expected)
    assert (good.status, refused.status) == ("success", "error")
    assert "must fit" in refused.content


def test_the_schema_keeps_the_order_and_the_docstring():
    @tool
    def paint(wall: str, colour: Colour = Colour.RED, coats: int = 2):
        """Paint a wall.

        Args:
            wall: Which one.
        """

    assert paint.description == "Paint a wall."
    assert list(paint.input_schema["properties"].items()) == [
        ("wall", {"type": "string", "description": "Which one."}),
        ("colour", {"type": "string", "enum": ["red"], "default": "red"}),
        ("coats", {"type": "integer", "default": 2}),
    ]
    assert paint.input_schema["required"] == ["wall"]


def test_faults_become_results_that_say_what_to_do():
    def add(a: int, b: int = 1):
        return a / b

    quoted, extra, broken, raised, unknown = run(
        [add],
        ToolUse("add", {"a": "4"}),
        ToolUse("add", {"a": 1, "c": 1}),
        ToolUse("add", '{"a": '),
        ToolUse("add", {"a": 1, "b": 0}),
        ToolUse("sub", {}),
    )
    assert quoted.content == "4.0"
    assert "unknown field `c`" in extra.content
    assert "not a JSON object" in broken.content
    assert raised.content == "ZeroDivisionError: division by zero"
    assert unknown.content.endswith("The tools are: add.")
    assert {result.status for result in (extra, broken, raised, unknown)} == {"error"}


def test_methods_wrapped_functions_and_raw_schemas():
    class Counter:
        count = 0

        @tool
        async def bump(self, by: int):
            self.count += by
            return self.count

    async def later(n: int):
        return ToolResult("", f"no {n}", "error")

    @functools.wraps(later)
    def wrapped(**keywords):
        return later(**keywords)

    raw = Tool("raw", "", {"properties": {"n": {"multipleOf": 3}}}, lambda n: [n])
    done = run(
        [Counter().bump, wrapped, raw],
        *(ToolUse("bump", {"by": 2}), ToolUse("later", {"n": 1})),
        *(ToolUse("raw", {"n": 3}), ToolUse("raw", {"n": 4})),
    )
    assert [result.content for result in done[:3]] == ["2", "no 1", "[3]"]
    assert [result.status for result in done] == ["success", "error", "success", "error"]
    with pytest.raises(TypeError, match="instance"):
        run([Counter.bump])


def test_a_tool_cannot_change_the_history_through_its_arguments():
    raw = Tool("raw", "", {}, lambda items: items.clear())
    with Agent(model := ScriptedModel([ToolUse("raw", {"items": [1]}), "ok"]), tools=[raw]) as a:
        a("Go")
    assert model.requests[1].messages[1].tool_uses[0].input == {"items": [1]}


def test_calls_overlap_unless_the_tool_is_exclusive():
    barrier, lock, order = threading.Barrier(3, timeout=30), threading.Lock(), []

    def meet(n: int):
        barrier.wait()
        return n

    @tool(exclusive=True)
    def alone(n: int):
        assert lock.acquire(blocking=False)
        order.append(n)
        lock.release()
        return n

    uses = [ToolUse(name, {"n": n}) for name in ("meet", "alone") for n in range(3)]
    assert [result.content for result in run([meet, alone], *uses)] == list("012012")
    assert order == [0, 1, 2]


def test_what_cannot_be_a_tool_is_refused_with_its_name():
    def spread(*values: int): ...
    def opaque(lock: threading.Thread): ...
    def generate():
        yield

    for function in (spread, opaque, generate):
        with pytest.raises(TypeError, match=function.__name__):
            tool(function)
    with pytest.raises(ValueError, match="two tools"):
        run([calculator, tool(lambda: 1, name="calculator")])


@pytest.mark.parametrize(
    ("expression", "value"),
    [("3 * 17", "51"), ("0.1 + 0.2", "0.3"), ("2^10", "1024"), (" sqrt(16) × -2", "-8")],
)
def test_calculator(expression, value):
    assert calculator(expression) == value


@pytest.mark.parametrize(
    "expression",
    [
        *("9**9**9", "pow(9, 9**9)", "round(5, -10**9)", "10**900 * 10**900", "1e308 * 10"),
        *("__import__('os')", "'a' * 3", "(1).real", "-" * 999 + "x", "1+" * 600, "(-8) ** 0.5"),
    ],
)
def test_calculator_refuses(expression):
    with pytest.raises(ValueError):
        calculator(expression)


def test_current_time_takes_zones_and_cities_but_not_paths():
    assert current_time("Asia/Tokyo").endswith("JST") and current_time("tokyo").endswith("JST")
    for name in ("Atlantis", "../../etc/passwd", "GMT+9"):
        with pytest.raises(ValueError, match="such as"):
            current_time(name)
    with pytest.raises(ValueError, match="such as Australia/Victoria"):
        current_time("America/Victoria")


@pytest.mark.parametrize(
    "section",
    [
        "Args:\n    order: Its\n        number.\n\n",
        "Parameters\n----------\norder : int\n    Its\n    number.\n\n",
        ":param order: Its\n    number.\n",
    ],
)
def test_all_of_a_docstring_but_its_parameters_is_the_description(section):
    def refund(order: int): ...

    rest = "Notes\n-----\nNever twice." if "---" in section else "Never twice."
    refund.__doc__ = f"Refund an order.\n\n{section}{rest}"
    assert tool(refund).description == f"Refund an order.\n\n{rest}"
    assert tool(refund).input_schema["properties"]["order"]["description"].startswith("Its")


def test_notes_on_parameters_that_cannot_be_parsed_stay_in_the_description():
    def look(city: str):
        """Look.

        Args:
            city - a name in English
        """

    assert "a name in English" in tool(look).description


def test_what_a_partial_fixes_is_hidden_from_the_model():
    def query(sql: "Annotated[str, 'not a ToolContext']", token: str, call: "ToolContext"):
        """Ask the database."""
        return [sql, token, call.conversation]

    fixed = tool(functools.partial(query, token="secret"))
    assert (fixed.name, fixed.description) == ("query", "Ask the database.")
    described = {"sql": {"description": "not a ToolContext", "type": "string"}}
    assert fixed.input_schema["properties"] == described
    good, bad = run(
        [fixed], ToolUse("query", {"sql": "s"}), ToolUse("query", {"sql": "s", "token": "mine"})
    )
    assert (good.content, bad.status) == ('["s","secret","default"]', "error")


def test_local_types_callable_objects_and_plain_results():
    class Size(enum.Enum):
        BIG = "big"

    class Measure:
        async def __call__(self, size: "Size", note: str = None):  # noqa: RUF013
            return {size: {"a": 1}.keys(), None: shutil.disk_usage("/")}

    (result,) = run([tool(Measure())], ToolUse("Measure", {"size": "big", "note": None}))
    assert result.content.startswith('{"big":["a"],"null":{"total":')


def test_one_reply_cannot_take_every_thread():
    started, release = threading.Event(), threading.Event()

    def hang(n: int):
        started.set()
        release.wait()

    hogging = [ToolUse("hang", {"n": n}) for n in range(8)]
    model = ScriptedModel([hogging, ToolUse("calculator", {"expression": "1"}), "ok", "ok"])
    config = AgentConfig(limits=Limits(threads=4))
    with Agent(model, tools=[hang, calculator], config=config) as agent:
        agent.supervisor.tell(Prompt("Go", "hog"))
        assert started.wait(30)
        assert agent("Go").text == "ok"
        release.set()
