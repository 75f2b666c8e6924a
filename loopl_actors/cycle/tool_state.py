"""Applies one call's changes to its conversation's state, which other calls may have changed."""

from collections.abc import Iterable, Mapping
from typing import Any

from msgspec import UNSET
from msgspec.json import encode

from loopl_actors.protocol.records import StateChange


def applied(
    state: Mapping[str, Any], changes: Iterable[StateChange], max_bytes: int
) -> dict[str, Any]:
    """The state with all of the changes. Raises `ValueError`, in words for the model."""
    new = dict(state)
    for change in changes:
        key, value = change.key, change.value
        new[key] = _merged(key, change.seen, new.get(key, UNSET), value) if change.read else value
    new = _present(new)
    # A state may shrink even if it stays over a limit that has been lowered since.
    if (size := len(encode(new))) > max_bytes and size > len(encode(state)):
        raise ValueError(too_large(size, max_bytes))
    return new


def _merged(key: str, seen: Any, current: Any, value: Any) -> Any:
    """A three-way merge: a call made `value` of what it had `seen`, which is now `current`."""
    if same(seen, current):
        return value
    if same(seen, value):
        return current
    if value is UNSET and current is UNSET:
        return UNSET
    if seen is UNSET and isinstance(value, dict | list):
        seen = type(value)()
    match seen, current, value:
        case dict(), dict(), dict():
            names, sides = current | value, (seen, current, value)
            return _present({n: _merged(key, *(s.get(n, UNSET) for s in sides)) for n in names})
        case list(), list(), list() if same(value[: len(seen)], seen):
            return current + value[len(seen) :]
    raise ValueError(f"another call changed state[{key!r:.60}] meanwhile; make one call at a time")


def _present(values: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in values.items() if value is not UNSET}


def same(one: Any, other: Any) -> bool:
    """Equality as JSON, where true is not 1."""
    return one is other or (one == other and encode(one) == encode(other))


def too_large(size: int, max_bytes: int) -> str:
    return (
        f"the state would take {size} bytes, and max_state_bytes is {max_bytes}; "
        "keep less in it, or raise that limit"
    )


def not_kept(error: ValueError, returned: str) -> str:
    """The result of a call whose changes were refused."""
    return f"The tool ran, but its changes to the state are lost: {error}. It returned: {returned}"
