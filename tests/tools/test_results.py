"""What the model is shown of the things that tools return and raise."""

import collections
import datetime
import json
import sqlite3
import threading
from contextlib import closing
from dataclasses import dataclass

import msgspec
import numpy as np
import pandas as pd
import pydantic
import pytest

from loopl_actors import ToolUse, tool
from tests.actors.test_tool_calls import run

PNG = b"\x89PNG\r\n\x1a\n\x00\x00\x00\rIHDR" + bytes(range(256)) * 400
NOTE = "[image/png, 102416 bytes: only text can be shown]"
ROOMS = pd.Series({"Bern": 7, "Oslo": 5})
SALES = pd.DataFrame({"city": ["Bern", "Oslo"], "n": [7, 5]})
ROWS = [{"city": "Bern", "n": 7}, {"city": "Oslo", "n": 5}]
Point = collections.namedtuple("Point", "x y")


@dataclass
class Box:
    item: object


class Packet(msgspec.Struct):
    item: object


class Upload(pydantic.BaseModel):
    item: bytes


def shown(function):
    (result,) = run([tool(function, name="give")], ToolUse("give"))
    return result.status, result.content


def row():
    with closing(sqlite3.connect(":memory:")) as database:
        database.row_factory = sqlite3.Row
        return database.execute("select 'Bern' as city, 7 as n").fetchone()


@pytest.mark.parametrize(
    ("value", "expected"),
    [
        (ROOMS, {"Bern": 7, "Oslo": 5}),
        (pd.Series([7, 5]), [7, 5]),
        (pd.Series([7, 5])[1:], {"1": 5}),
        (pd.Series([7, 5], ["a", "a"]), [["a", 7], ["a", 5]]),
        (SALES.set_index(["city", "n"]).assign(m=1)["m"], {'["Bern",7]': 1, '["Oslo",5]': 1}),
        (SALES, ROWS),
        (SALES.set_index("city"), ROWS),
        (ROOMS.to_frame("n"), [{"index": "Bern", "n": 7}, {"index": "Oslo", "n": 5}]),
        (pd.DataFrame([[1, 2]], columns=["a", "a"]), [[["a", 1], ["a", 2]]]),
        (SALES[:0], {"city": [], "n": []}),
        (pd.Timestamp("2030-01-31 09:30", tz="UTC"), "2030-01-31T09:30:00+00:00"),
        (pd.Series([1], pd.to_datetime(["2030-01-31"])), {"2030-01-31T00:00:00": 1}),
        ([pd.NaT, pd.NA, pd.Period("2030-01")], [None, None, "2030-01"]),
        (pd.Timedelta(days=1), "P1DT0H0M0S"),
        (np.array(["2030-01-31"], "datetime64[ns]"), ["2030-01-31T00:00:00.000000000"]),
        (np.array([("Bern", 7), ("Oslo", 5)], [("city", "U4"), ("n", "i4")]), ROWS),
        ({np.int64(1): np.float32(0.5), (1, 2): np.eye(1)}, {"1": 0.5, "[1,2]": [[1.0]]}),
        ({1: "a", "1": "b"}, [[1, "a"], ["1", "b"]]),
        ({datetime.date(2030, 1, 31): 1}, {"2030-01-31": 1}),
        (row(), ROWS[0]),
        (Box(Point(1, ROOMS)), {"item": {"x": 1, "y": {"Bern": 7, "Oslo": 5}}}),
        ({"item": memoryview(PNG)}, {"item": NOTE}),
        (Box(msgspec.UNSET), {}),
        (Box(PNG), {"item": NOTE}),
        (Packet(PNG), {"item": NOTE}),
        (Upload(item=PNG), {"item": NOTE}),
        ({"n": 7, "by": threading.Event()}, {"n": 7, "by": "[Event has no JSON form]"}),
    ],
    ids=lambda value: type(value).__name__,
)
def test_data_keeps_its_labels_and_its_meaning(value, expected):
    status, content = shown(lambda: value)
    assert (status, json.loads(content)) == ("success", expected)


@pytest.mark.parametrize(
    ("data", "expected"),
    [
        (PNG, NOTE),
        (bytearray(3), "[binary, 3 bytes: only text can be shown]"),
        ("Åse\n".encode(), "Åse\n"),
        (b"The caf\xe9 is open.", "The caf\ufffd is open."),
    ],
    ids=["png", "zeros", "text", "broken text"],
)
def test_bytes_are_text_or_a_note(data, expected):
    assert shown(lambda: data) == ("success", expected)


@pytest.mark.parametrize(
    ("message", "expected"),
    [
        (
            "no route to postgres://ana:hunter2@db/shop",
            "no route to postgres://ana:[secret]@db/shop",
        ),
        ("404 for /v1?q=oslo&api_key=abc123&n=1", "404 for /v1?q=oslo&api_key=[secret]&n=1"),
        ("bad dsn: user=ana password=hunter2", "bad dsn: user=ana password=[secret]"),
        ("sent Bearer abcdefgh12345678", "sent Bearer [secret]"),
        ("refused tok-0123456789", "refused [secret]"),
        (
            "no key 'Oslo'; sort_key=name, max_tokens=5",
            "no key 'Oslo'; sort_key=name, max_tokens=5",
        ),
    ],
)
def test_credentials_in_an_exception_do_not_reach_the_model(message, expected, monkeypatch):
    def fail():
        raise ValueError(message)

    monkeypatch.setenv("SHOP_TOKEN", "tok-0123456789")
    assert shown(fail) == ("error", f"ValueError: {expected}")
