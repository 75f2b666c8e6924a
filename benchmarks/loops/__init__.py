"""Each framework's loop around a model that answers at once.

A module's `prepare(cycles, tools, store)` returns a function that runs one prompt: the model calls
`echo` that many times and then answers. It returns how many of the calls succeeded. Where the store
may be PostgreSQL, it can be called again with the name of a new conversation.
"""

import itertools


def echo(n: int) -> int:
    """Give the number back."""
    return n


def names(tools):
    return ["echo", *(f"spare_{n}" for n in range(1, tools))]


def arguments(cycles):
    """For each model call, the number to echo, or 0 when it is time to answer."""
    return itertools.cycle([*range(1, cycles + 1), 0])
