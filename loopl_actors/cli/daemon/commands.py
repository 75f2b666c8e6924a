"""The arguments and the help of each command. Each imports its work when it is called."""

from pathlib import Path
from typing import Annotated, Literal

from typer import Argument, Exit, Option, Typer

from loopl_actors.cli.options import CONVERSATION, IMAGE, JSON_EVENTS, PROMPT, STORE

app = Typer()

Store = Annotated[str, STORE]
Retry = Annotated[
    float, Option(min=0, metavar="SECONDS", help="If there is no daemon, wait this long for one.")
]


@app.command()
def send(
    store: Store,
    prompt: Annotated[str | None, PROMPT] = None,
    conversation: Annotated[str, CONVERSATION] = "default",
    context: Annotated[
        str | None,
        Option(envvar="LOOPL_CONTEXT", metavar="JSON", help="For tools, such as who is asking."),
    ] = None,
    image: Annotated[list[Path] | None, IMAGE] = None,
    run_id: Annotated[
        str | None,
        Option(
            metavar="ID", help="Name the run. One that has this name is followed, not repeated."
        ),
    ] = None,
    if_busy: Annotated[
        Literal["queue", "reject", "replace", "steer"],
        Option(help="What the prompt does if another run is under way."),
    ] = "queue",
    no_wait: Annotated[
        bool, Option("--no-wait", help="Print the run's id once the prompt is stored, and exit.")
    ] = False,
    json: Annotated[bool, JSON_EVENTS] = False,
    retry: Retry = 0,
) -> None:
    """Send a prompt to a daemon, and print the answer.

    The run goes on if this command ends. The exit status is 0 if answered, 1 if failed, 2 for bad
    usage, 3 if halted and 4 if it should be sent again with its run id.
    """
    from loopl_actors.cli.daemon.send import Sender, make_prompt

    command = make_prompt(prompt, image or [], conversation, context, run_id, if_busy)
    follows = run_id is not None and prompt is None
    raise Exit(Sender(store, command, follows, not no_wait, json).send(retry))


@app.command()
def status(
    store: Store,
    json: Annotated[bool, Option("--json", help="Print it all as one JSON object.")] = False,
    retry: Retry = 0,
) -> None:
    """Show a daemon's health, its runs and what waits.

    The exit status is 0 if it takes prompts, 1 if it is shutting down or its store has failed, and
    4 if there is no daemon.
    """
    from loopl_actors.cli.daemon.status import show_status

    show_status(store, retry, json)


@app.command()
def approve(
    store: Store,
    approval_id: Annotated[str, Argument(metavar="ID", help="As loopl status lists it.")],
    reason: Annotated[
        str, Argument(metavar="REASON", help="Why it is denied, for the model.", show_default=False)
    ] = "",
    deny: Annotated[bool, Option("--deny", help="Deny the call instead.")] = False,
    by: Annotated[
        str | None, Option(metavar="NAME", help="Who decides, if not your login name.")
    ] = None,
    arguments: Annotated[
        str | None, Option(metavar="JSON", help="Allow it with these in place of all its own.")
    ] = None,
    retry: Retry = 0,
) -> None:
    """Allow or deny a call that waits for approval.

    The exit status is 0 once that is stored, 1 for an unknown id, 4 if there is no daemon and 5 if
    the call had stopped waiting.
    """
    from loopl_actors.cli.daemon.control import decide

    decide(store, retry, approval_id, not deny, reason, by, arguments)


@app.command()
def deliver(
    store: Store,
    call_id: Annotated[str, Argument(metavar="ID", help="As loopl status lists it.")],
    result: Annotated[str, Argument(metavar="RESULT", help="Use - to read it from stdin.")],
    error: Annotated[bool, Option("--error", help="The model reads it as a failure.")] = False,
    retry: Retry = 0,
) -> None:
    """Give a waiting call its result, or a question its answer.

    The exit status is 0 once that is stored, 1 for an unknown id, 4 if there is no daemon and 5 if
    the call had stopped waiting.
    """
    from loopl_actors.cli.daemon.control import deliver_result

    deliver_result(store, retry, call_id, result, error)


@app.command()
def stop(
    store: Store,
    conversation: Annotated[str, Argument(metavar="CONVERSATION", help="Whose runs to stop.")],
    run_id: Annotated[
        str | None, Option(metavar="ID", help="Stop this run alone, and leave the others.")
    ] = None,
    retry: Retry = 0,
) -> None:
    """Stop a conversation's run and its queue.

    The exit status is 0 once they have ended, 4 if there is no daemon and 5 if nothing was there
    to stop.
    """
    from loopl_actors.cli.daemon.control import stop_runs

    stop_runs(store, retry, conversation, run_id)
