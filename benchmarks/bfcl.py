"""Single-turn cases of the Berkeley Function Calling Leaderboard, and how a reply is scored.

The cases and their answers are the work of the Gorilla project at UC Berkeley, under Apache 2.0.
They are read from its `bfcl-eval` wheel, which is downloaded but not installed.
"""

import json
import random
import re
import subprocess
import sys
import zipfile
from dataclasses import dataclass
from itertools import permutations

from jsonschema import Draft202012Validator

from loopl_actors.protocol.content import ToolSpec
from tests.support.llama_source import CACHE

VERSION = "2026.3.23"
SETS = ("simple_python", "multiple", "parallel", "parallel_multiple", "irrelevance", "live_simple")
SPLITS = {"report": 0, "tune": 2}  # a row's number, modulo 4
TYPES = {"dict": "object", "float": "number", "tuple": "array"}


@dataclass(frozen=True)
class Case:
    id: str
    system_prompt: str
    question: str
    tools: tuple[ToolSpec, ...]
    answer: list[dict]  # for each call, its name and each argument's acceptable values

    @property
    def set(self):
        return self.id.rpartition("_")[0]


def cases(split, per_set):
    """A seeded sample of even rows, taking the sets in turn. A larger one extends a smaller."""
    samples = []
    for name in SETS:
        rows = [case for case in read_set(name) if number(case.id) % 4 == SPLITS[split]]
        random.Random(0).shuffle(rows)
        samples.append(rows[:per_set])
    return [case for group in zip(*samples, strict=False) for case in group]


def number(case_id):
    return int(case_id.rpartition("_")[2].partition("-")[0])


def wheel():
    path = CACHE / "bfcl" / f"bfcl_eval-{VERSION}-py3-none-any.whl"
    if not path.exists():
        pip = [sys.executable, "-m", "pip", "download", "--quiet", "--no-deps"]
        subprocess.run([*pip, "--dest", path.parent, f"bfcl-eval=={VERSION}"], check=True)
    return path


def read(path):
    """The rows of a file in the leaderboard's data folder."""
    with zipfile.ZipFile(wheel()) as archive:
        return list(map(json.loads, archive.read(f"bfcl_eval/data/{path}").splitlines()))


def answers(name):
    return {row["id"]: row["ground_truth"] for row in read(f"possible_answer/BFCL_v4_{name}.json")}


def read_set(name):
    expected = {} if name == "irrelevance" else answers(name)
    for row in read(f"BFCL_v4_{name}.json"):
        tools = tuple(
            ToolSpec(tool["name"], tool["description"], json_schema(tool["parameters"]))
            for tool in row["function"]
        )
        said = {message["role"]: message["content"] for message in row["question"][0]}
        answer = expected.get(row["id"], [])
        yield Case(row["id"], said.get("system", ""), said["user"], tools, answer)


def json_schema(schema):
    """The leaderboard names types as Python does."""
    converted = dict(schema)
    if converted.get("type") == "any":
        del converted["type"]
    elif "type" in converted:
        converted["type"] = TYPES.get(schema["type"], schema["type"])
    if "items" in schema:
        converted["items"] = json_schema(schema["items"])
    if "properties" in schema:
        converted["properties"] = {k: json_schema(v) for k, v in schema["properties"].items()}
    return converted


def breaks_schema(case, name, arguments):
    schemas = {tool.name: tool.input_schema for tool in case.tools}
    return name not in schemas or not Draft202012Validator(schemas[name]).is_valid(arguments)


def is_right(case, calls):
    """Whether `calls`, each a name and arguments, are the expected ones in any order."""
    return len(calls) == len(case.answer) and any(
        all(
            name in expected and fits(arguments, expected[name])
            for (name, arguments), expected in zip(order, case.answer, strict=True)
        )
        for order in permutations(calls)
    )


def fits(value, expected):
    """An expected object lists each key's acceptable values; "" means that it may be left out."""
    if isinstance(expected, dict):
        return (
            isinstance(value, dict)
            and all(key in value or "" in options for key, options in expected.items())
            and all(any(fits(v, o) for o in expected.get(key, ())) for key, v in value.items())
        )
    if isinstance(expected, list):
        same_size = isinstance(value, list) and len(value) == len(expected)
        return same_size and all(map(fits, value, expected))
    if isinstance(expected, str):
        return isinstance(value, str) and standard(value) == standard(expected)
    return value == expected and isinstance(value, bool) == isinstance(expected, bool)


def standard(text):
    """The leaderboard ignores case, spaces and some punctuation."""
    return re.sub(r"[ ,./_*^-]", "", text).lower().replace("'", '"')
