"""The commands. Each imports its work when it is called, so that `--help` starts at once."""

from dataclasses import replace
from pathlib import Path
from typing import Annotated

from typer import Argument, Exit, Option, Typer

from loopl_actors.cli.copy import copy
from loopl_actors.cli.daemon import commands as daemon
from loopl_actors.cli.options import IMAGE, JSON_EVENTS, PROMPT, STORE, Options, with_options
from loopl_actors.cli.replay import replay

app = Typer(
    help="A tool-calling agent on a local model.",
    no_args_is_help=True,
    add_completion=False,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
)


def _show_version(asked: bool) -> None:
    if asked:
        from importlib.metadata import version

        print(f"loopl {version('loopl-actors')}")
        raise Exit


@app.callback()
def before_any_command(
    version: Annotated[
        bool, Option("--version", callback=_show_version, help="Show the version and exit.")
    ] = False,
) -> None:
    pass


@app.command()
@with_options()
def run(
    options: Options,
    prompt: Annotated[str | None, PROMPT] = None,
    image: Annotated[list[Path] | None, IMAGE] = None,
    json: Annotated[bool, JSON_EVENTS] = False,
) -> None:
    """Answer one prompt.

    The answer goes to stdout and all else to stderr. The exit status is 0 if answered, 1 if
    failed, 2 for bad usage, 3 if halted and 130 if interrupted.
    """
    from loopl_actors.cli.run import answer

    raise Exit(answer(options, prompt, image or [], json))


@app.command()
@with_options()
def chat(options: Options) -> None:
    """Talk with the agent in the terminal."""
    from loopl_actors.cli.chat import start_chat

    start_chat(options)


@app.command()
@with_options("model", "tools", "mcp", "system", "context_length", "reasoning", "gpu_layers")
def inspect(
    options: Options,
    name: Annotated[
        str | None,
        Argument(metavar="MODEL", help="The same as --model. With neither, the default."),
    ] = None,
    prompt: Annotated[str, Option(metavar="TEXT", help="The user's message.")] = "Hello.",
) -> None:
    """Show a local model's dialect, device, memory and prompt.

    It fetches the model if it has to, but does not load the weights.
    """
    from loopl_actors.cli.inspection import show_model

    show_model(replace(options, model=name or options.model), prompt)


app.add_typer(daemon.app)
app.command()(replay)
app.command()(copy)


@app.command()
def history(
    store: Annotated[str, STORE],
    name: Annotated[
        str | None, Argument(metavar="CONVERSATION", help="The one to show. With none, list all.")
    ] = None,
    conversation: Annotated[str | None, Option("--conversation", "-c", hidden=True)] = None,
    last: Annotated[
        int | None, Option(min=1, metavar="COUNT", help="Only this many of the newest.")
    ] = None,
    json: Annotated[bool, Option("--json", help="Export, as one JSON object a line.")] = False,
) -> None:
    """List, show or export stored conversations.

    It only reads, so a daemon may be writing to the store.
    """
    from loopl_actors.cli.history import list_conversations, show_conversation

    if chosen := name or conversation:
        show_conversation(store, chosen, last, json)
    else:
        list_conversations(store, last, json)


@app.command()
def pull(
    name: Annotated[
        str | None,
        Argument(metavar="MODEL", help="org/repo[:QUANT] or a folder. With none, the default."),
    ] = None,
    model: Annotated[str | None, Option("--model", "-m", envvar="LOOPL_MODEL", hidden=True)] = None,
) -> None:
    """Fetch a model, and print the path of its GGUF."""
    from loopl_actors.cli.models import pull_by_name

    pull_by_name(name or model)
