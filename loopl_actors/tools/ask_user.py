"""A tool by which the model asks its user a question."""

from loopl_actors.protocol.tool import Deferred
from loopl_actors.tools.decorator import tool


@tool(idempotent=True, always_shown=True)
def ask_user(question: str) -> Deferred:
    """Ask the user a question and wait for the answer. Use it for what only the user knows.

    Args:
        question: One clear question.
    """
    if not question.strip():
        raise ValueError("the question is blank; write one")
    return Deferred()
