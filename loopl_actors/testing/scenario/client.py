"""The sender of a scenario's commands."""

from collections.abc import Callable
from typing import Any

from loopl_actors.actors.conversation.jobs import FORWARDED
from loopl_actors.protocol import commands, events
from loopl_actors.testing.scenario.trace import Trace


class Client:
    """Is the `reply_to` of each command, and adds what it is told to the trace unless `muted`."""

    def __init__(self, trace: Trace, now: Callable[[], float]) -> None:
        self.trace, self.now, self.muted = trace, now, False
        self._subscribers: dict[str, _Subscriber] = {}
        self._approvals: dict[str, str] = {}
        self._decided: set[str] = set()
        # The calls that have been deferred, and whether a step has delivered to each.
        self._deferred: dict[str, bool] = {}
        self._last: object = None

    def tell(self, message: Any) -> None:
        # A sub-agent's event comes twice: to its parent's `reply_to`, and to the subscriber.
        if self.muted or (isinstance(message, FORWARDED) and message == self._last):
            return
        self._last = message
        if isinstance(message, events.ApprovalNeeded):
            self._approvals[message.tool_use.id] = message.approval_id
        elif isinstance(message, events.ResultNeeded):
            self._deferred.setdefault(message.tool_use_id, False)
        self.trace.add_message(message, self.now())

    def command(self, kind: type[commands.Command], fields: dict[str, Any]) -> commands.Command:
        """A command from a step's fields, with real ids for the trace's names, such as `r1`."""
        given: dict[str, Any] = {key: value for key, value in fields.items() if value is not None}
        given.setdefault("reply_to", self)
        for key in given.keys() & {"conversation", "run_id"}:
            given[key] = self.trace.id_of(fields[key])
        return kind(**{key: given[key] for key in kind.__struct_fields__ if key in given})

    def approval_id(self, call: str | None) -> str:
        """That of the call or, with `None`, of the oldest call that is undecided."""
        open_calls = (c for c, asked in self._approvals.items() if asked not in self._decided)
        if (call := call or next(open_calls, None)) is None or call not in self._approvals:
            raise ValueError("no such call has asked for approval; add `on: ApprovalNeeded`")
        self._decided.add(self._approvals[call])
        return self._approvals[call]

    def deferred_call(self, call: str | None) -> str:
        """The call or, with `None`, the oldest deferred one that no step has delivered to."""
        open_calls = (each for each, delivered in self._deferred.items() if not delivered)
        if (call := call or next(open_calls, None)) is None:
            raise ValueError("no call waits for a result; add `on: ResultNeeded`, or name a `call`")
        self._deferred[call] = True
        return call

    def subscriber(self, name: str) -> commands.Recipient:
        return self._subscribers.setdefault(name, _Subscriber(name, self))


class _Subscriber:
    def __init__(self, name: str, client: Client) -> None:
        self._name, self._client = name, client

    def tell(self, message: events.Event) -> None:
        client, heard = self._client, {"by": self._name, "event": type(message).__name__}
        if not client.muted:
            client.trace.add("Heard", client.now(), message.conversation, message.run_id, **heard)
