"""The options that several commands share. `Options` has those of `run`, `chat` and `inspect`."""

import dataclasses
import enum
import inspect
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

STORE = Option(
    "--store", envvar="LOOPL_STORE", metavar="STORE", help="A SQLite file, or a postgresql:// URL."
)
CONVERSATION = Option("--conversation", "-c", metavar="NAME", help="The conversation to add to.")
IMAGE = Option(metavar="FILE", help="An image to ask about. It may be repeated.")
PROMPT = Argument(metavar="PROMPT", help="Use - to read it from stdin. With none, continue.")
JSON_EVENTS = Option("--json", help="Print each event as a line of JSON.")


class IfSuspended(enum.StrEnum):
    ASK = "ask"
    RESUME = "resume"
    DISCARD = "discard"


@dataclasses.dataclass(frozen=True, kw_only=True)
class Options:
    model: Annotated[
        str | None,
        Option(
            "--model",
            "-m",
            envvar="LOOPL_MODEL",
            metavar="MODEL",
            help="A .gguf file, a weights folder, org/repo[:QUANT], ollama:NAME, openai:NAME "
            "or anthropic:NAME.",
        ),
    ] = None
    base_url: Annotated[
        str | None,
        Option(metavar="URL", help="The server of a remote model. Its key is LOOPL_API_KEY."),
    ] = None
    tools: Annotated[
        list[Path] | None,
        Option(
            metavar="FILE.py",
            help="Use this file's tools and hooks, not calculator and current_time. Repeatable.",
        ),
    ] = None
    mcp: Annotated[
        list[Path] | None,
        Option(metavar="FILE.json", help="Use the tools of this mcpServers file. Repeatable."),
    ] = None
    ask: Annotated[
        list[str] | None,
        Option(metavar="PATTERN", help="Ask before MCP tools such as 'write_*' run. Repeatable."),
    ] = None
    system: Annotated[str, Option(metavar="TEXT", help="The system prompt.")] = ""
    store: Annotated[str | None, STORE] = None
    conversation: Annotated[str, CONVERSATION] = "default"
    suspended: Annotated[
        IfSuspended, Option(help="What a new prompt does with the conversation's suspended runs.")
    ] = IfSuspended.ASK
    context_length: Annotated[
        int | None, Option(min=16, metavar="TOKENS", help="The size of the model's context.")
    ] = None
    max_tokens: Annotated[
        int | None, Option(min=1, metavar="TOKENS", help="The longest reply.")
    ] = None
    temperature: Annotated[
        float | None, Option(min=0, metavar="NUMBER", help="0 always takes the likeliest token.")
    ] = None
    seed: Annotated[
        int | None,
        Option(min=0, metavar="NUMBER", help="Makes a local model's replies repeatable."),
    ] = None
    reasoning: Annotated[
        str | None,
        Option(metavar="on|off|TOKENS", help="Whether a local model thinks first, or how long."),
    ] = None
    threads: Annotated[
        int | None, Option(min=1, metavar="COUNT", help="CPU threads of a local model.")
    ] = None
    gpu_layers: Annotated[
        int | None, Option(min=0, metavar="COUNT", help="GPU layers of a local model, if not all.")
    ] = None
    max_iterations: Annotated[
        int | None,
        Option(min=1, metavar="COUNT", help="Model calls a prompt may take; in run, 20 if unset."),
    ] = None
    record: Annotated[
        Path | None, Option(metavar="FILE.yaml", help="Save what happens as a scenario to replay.")
    ] = None
    verbose: Annotated[bool, Option("--verbose", "-v", help="Show the structured log.")] = False


Command = Callable[..., None]


def with_options(*only: str) -> Callable[[Command], Command]:
    """Show typer these fields of `Options`, or all, in place of a command's first parameter."""
    fields = inspect.signature(Options).parameters
    shared = {name: fields[name] for name in only or fields}

    def decorate(command: Command) -> Command:
        own = list(inspect.signature(command).parameters.values())[1:]

        def flat(**given: Any) -> None:
            command(Options(**{name: given.pop(name) for name in shared}), **given)

        flat.__name__, flat.__doc__ = command.__name__, command.__doc__
        vars(flat)["__signature__"] = inspect.Signature([*own, *shared.values()])
        return flat

    return decorate
