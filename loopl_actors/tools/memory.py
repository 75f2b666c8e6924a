"""`memory`: tools for notes that outlast a conversation."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

from loopl_actors.protocol import search
from loopl_actors.protocol.commands import scope_name
from loopl_actors.protocol.content import Message, quoted
from loopl_actors.protocol.search import Passage
from loopl_actors.protocol.tool import Tool, ToolContext
from loopl_actors.tools.decorator import tool
from loopl_actors.tools.recall import OFFERED, Shown, worth_offering

MAX_NOTE_CHARS = 1000
FOUND = 10


def memory(scope: str | int | Callable[[Any], str | int | None]) -> list[Tool]:
    """The tools `keep_note`, `find_notes` and `drop_note`.

    `scope` says whose notes they are: a name, or a function of the prompt's `context`. A prompt has
    no scope, and so no notes, if that returns None or "", or fails for a missing key or context.
    """
    fixed = None if callable(scope) else scope_name(scope)

    def scope_of(context: Any) -> str | None:
        if not callable(scope):
            return fixed
        try:
            name = scope(context)
        except (LookupError, TypeError, AttributeError) as error:
            if context is not None and not isinstance(error, LookupError):
                raise
            return None
        return None if name in (None, "") else scope_name(name)

    def required_scope(ctx: ToolContext) -> str:
        if (name := scope_of(ctx.context)) is None:
            raise ValueError("this prompt has no scope, so it can neither keep nor read notes")
        return name

    def keep_note(text: str, ctx: ToolContext) -> str:
        """Remember a fact for later conversations.

        Args:
            text: The fact, as a whole sentence.
        """
        if not 0 < len(text := text.strip()) <= MAX_NOTE_CHARS:
            raise ValueError(f"a note has 1 to {MAX_NOTE_CHARS} characters; give one short fact")
        ctx.ask_store(search.KeepNote(required_scope(ctx), text))
        return "The note is kept."

    def find_notes(ctx: ToolContext, query: str = "") -> str:
        """Search the notes from earlier conversations.

        Args:
            query: The words to look for, or none for the newest notes.
        """
        name = required_scope(ctx)
        if query.strip():
            matches = ctx.ask_store(search.Search(search.notes_of(name), query))
            notes = [match.passage for match in matches[:FOUND]]
        else:
            notes = ctx.ask_store(search.ListNotes(name, FOUND))
        return "\n".join(map(_line, notes)) or "No note matches."

    def drop_note(id: str, ctx: ToolContext) -> str:
        """Delete a note that is wrong or no longer wanted.

        Args:
            id: Such as note_3.
        """
        name = required_scope(ctx)
        if not ctx.ask_store(search.ReadPassages(search.notes_of(name), id)):
            return f"There is no note {quoted(id)}. Call find_notes for the ids."
        ctx.ask_store(search.DropNote(name, id))
        return "The note is deleted."

    def offer(prompt: str, window: Sequence[Message], ctx: ToolContext) -> list[str]:
        if (name := scope_of(ctx.context)) is None:
            return []
        matches, shown = ctx.ask_store(search.Search(search.notes_of(name), prompt)), Shown(window)
        notes = (match.passage for match in worth_offering(matches))
        return [_line(note) for note in notes if note not in shown][:OFFERED]

    # Each is safe to run again after a crash, so the model never has to guess whether it ran.
    functions = keep_note, find_notes, drop_note
    keep, find, drop = (tool(each, idempotent=True, always_shown=True) for each in functions)
    return [keep, dataclasses.replace(find, offer=offer), drop]


def _line(note: Passage) -> str:
    return f"{note.source}: {quoted(note.text)}"
