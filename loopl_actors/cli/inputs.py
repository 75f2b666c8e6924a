"""Reads what a command is given: a prompt, its images, stdin and JSON. Raises `UsageError`."""

from pathlib import Path
from typing import Any

import msgspec

from loopl_actors.cli.terminal import UsageError
from loopl_actors.protocol.config import Limits
from loopl_actors.protocol.image import Image


def read_prompt(prompt: str | None, files: list[Path]) -> tuple[str | None, list[Image]]:
    if prompt == "-":
        prompt = read_stdin(Limits().max_prompt_chars)
    if prompt is not None and not prompt.strip():
        raise UsageError("the prompt is blank; write one, or leave it out to continue")
    if files and prompt is None:
        raise UsageError("--image needs a prompt, such as a question about it")
    try:
        return prompt, [Image.open(file) for file in files]
    except (OSError, ValueError) as error:
        raise UsageError(f"cannot use an image: {error}") from None


def read_stdin(limit: int, errors: str = "strict") -> str:
    try:
        with open(0, encoding="utf-8-sig", errors=errors, closefd=False) as stdin:
            text = stdin.read(limit + 1)
    except UnicodeDecodeError:
        raise UsageError("stdin is not UTF-8 text; convert it first") from None
    if len(text) > limit:
        raise UsageError(f"stdin has more than {limit:,} characters; shorten it")
    return text.rstrip("\n")


def parse_json(text: str | None, option: str) -> Any:
    try:
        return None if text is None else msgspec.json.decode(text)
    except (ValueError, RecursionError) as error:
        example = """'{"user": "ana"}'"""
        raise UsageError(f"{option} takes JSON, quoted as in {example}: {error}") from None
