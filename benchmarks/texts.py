"""The tasks of `edit` and `chat`, on Python's own source and language reference."""

import inspect
import re
import textwrap
from collections.abc import Sequence
from dataclasses import dataclass
from importlib import import_module
from random import Random

from benchmarks.task_format import Call, Exchange, Offer, Step, offer

MODULES = """base64 calendar difflib email.utils ftplib gzip imaplib logging.handlers mimetypes
pickletools plistlib quopri random shutil smtplib statistics tarfile uuid zipfile"""
FILE_CHARS = range(600, 900)
PASSAGE_CHARS = 2300  # About 500 tokens.


def file_tools(files: dict[str, str]) -> list[Offer]:
    """Nothing reaches the disk, since the call is all that is checked."""

    @offer(path="The name of the file.")
    def read_file(path: str):
        """Read a text file."""
        return files.get(path, f"Error: there is no file called {path}")

    @offer(path="The name of the file.", content="The whole new text of the file.")
    def write_file(path: str, content: str):
        """Write a text file."""
        return f"saved {path}"

    return [read_file, write_file]


@dataclass(frozen=True)
class Edit:
    """Write back a file that has been read, with its one `old` number made `new`."""

    path: str
    text: str
    old: str
    new: str

    @property
    def step(self) -> Step:
        call = ("read_file", {"path": self.path})
        read = Exchange(f"Read the file {self.path}.", [(call, self.text)])
        prompt = (
            f"Use write_file to save the whole of {self.path} again, with {self.old} changed to "
            f"{self.new} and every other line as it is."
        )
        return Step(self.path, prompt, [read])

    def passed(self, answer: str, made: Sequence[Call]) -> bool:
        wanted = self.text.replace(self.old, self.new).strip()
        written = [given.get("content") for name, given in made if name == "write_file"]
        return bool(answer.strip() and written) and str(written[-1]).strip() == wanted


def edits(random: Random, count: int) -> list[Edit]:
    """Each file is one function of the standard library."""
    found = {}
    for module in map(import_module, MODULES.split()):
        for name, function in inspect.getmembers(module, inspect.isfunction):
            if function.__module__ == module.__name__:
                text = textwrap.dedent(inspect.getsource(function))
                numbers = [n for n in re.findall(r"\b[1-9]\d*\b", text) if text.count(n) == 1]
                if numbers and len(text) in FILE_CHARS:
                    found[f"{name.strip('_')}.py"] = text, numbers
    chosen = []
    for path in random.sample(sorted(found), min(count, len(found))):
        text, numbers = found[path]
        old = random.choice(numbers)
        chosen.append(Edit(path, text, old, str(int(old) + random.randrange(1, 10))))
    return chosen


def passage(random: Random) -> str:
    """The opening prose of a topic, without its examples and grammar."""
    from pydoc_data.topics import topics

    texts = []
    for _, topic in sorted(topics.items()):
        prose = [p for p in topic.split("\n\n") if p[:1].isalpha() and p.endswith(".")]
        if len(text := " ".join(" ".join(prose).split())) > PASSAGE_CHARS:
            texts.append(text[: text.rindex(". ", 0, PASSAGE_CHARS) + 1])
    return random.choice(texts)


@dataclass(frozen=True)
class Essay:
    """Prose that must be long: the token limit cuts it at the same length on every side."""

    step: Step
    words: int

    def passed(self, answer: str, made: Sequence[Call]) -> bool:
        return len(answer.split()) >= self.words
