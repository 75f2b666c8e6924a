"""`ToolContext.state`: one call's private copy of its conversation's state."""

import json
from collections.abc import Iterator, Mapping, MutableMapping
from typing import Any

from msgspec import UNSET

from loopl_actors.cycle.tool_state import same, too_large
from loopl_actors.protocol.content import checked
from loopl_actors.protocol.copies import detached
from loopl_actors.protocol.records import StateChange


class CallState(MutableMapping[str, Any]):
    """Copies a value when it is first read, so a call pays only for the keys that it uses."""

    def __init__(self, committed: Mapping[str, Any], max_bytes: int) -> None:
        self._committed, self._max_bytes = committed, max_bytes
        # The keys that were used, with UNSET for one that is absent, and those used first to read.
        self._used: dict[str, Any] = {}
        self._read: set[str] = set()

    def __getitem__(self, key: str) -> Any:
        if key not in self._used:
            self._read.add(key)
            self._used[key] = detached(self._committed.get(key, UNSET))
        if self._used[key] is UNSET:
            raise KeyError(key)
        return self._used[key]

    def __setitem__(self, key: str, value: Any) -> None:
        self._storable(key, value)
        self._used[key] = value

    def __delitem__(self, key: str) -> None:
        self[key]
        self._used[key] = UNSET

    def __iter__(self) -> Iterator[str]:
        return (
            key for key, value in {**self._committed, **self._used}.items() if value is not UNSET
        )

    def __len__(self) -> int:
        return sum(1 for _ in self)

    def __repr__(self) -> str:
        return repr(dict(self))

    def changes(self) -> tuple[StateChange, ...]:
        """What the call has changed, also in place. Raises `ValueError` if it cannot be stored."""
        found = []
        for key, used in list(self._used.items()):
            value = used if used is UNSET else self._storable(key, used)
            if key not in self._read:
                found.append(StateChange(key, value))
            elif not same(seen := self._committed.get(key, UNSET), value):
                found.append(StateChange(key, value, read=True, seen=seen))
        return tuple(found)

    def _storable(self, key: str, value: Any) -> Any:
        """The value as it will be read back. A set or a date would come back as something else."""
        name = f"state[{key!r:.60}]"
        if not isinstance(key, str):
            raise ValueError(f"{name} needs text for its key")
        try:
            text = json.dumps(
                {key: value}, allow_nan=False, ensure_ascii=False, separators=(",", ":")
            )
        except (TypeError, ValueError, RecursionError) as error:
            raise ValueError(f"{name} is not JSON ({error}); convert it first") from None
        if (size := len(text.encode(errors="replace"))) > self._max_bytes:
            raise ValueError(too_large(size, self._max_bytes))
        return checked(json.loads(text), Any, name)[key]
