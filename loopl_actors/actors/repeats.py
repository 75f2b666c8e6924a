"""What makes a command safe to send again when its answer is lost, as a `run_id` does a prompt."""

from collections.abc import Sequence

import msgspec
from msgspec.structs import replace

from loopl_actors.cycle.effects import Commit, Effect
from loopl_actors.cycle.state import Conversation
from loopl_actors.protocol import answers
from loopl_actors.protocol.commands import Decide, Deliver, Recipient, ReplaceMessages, Stop
from loopl_actors.protocol.content import new_id
from loopl_actors.protocol.records import Wait
from loopl_actors.runtime.subscribers import answer

TakesReceipt = Decide | Deliver | ReplaceMessages


class Receipt(msgspec.Struct):
    """An id that is committed with a command's change, as a wait that has no deadline.

    The command's recipient carries it, in its attribute `receipt`.
    """

    id: str = msgspec.field(default_factory=lambda: f"receipt:{new_id()}")
    may_be_stored: bool = False

    def add_to(self, effects: tuple[Effect, ...], conversation: str) -> tuple[Effect, ...]:
        """Put it in the commit of its command's step, if that has changed anything."""
        if not (effects and isinstance(commit := effects[0], Commit)):
            return effects
        self.may_be_stored = True
        return Commit((*commit.writes, Wait(self.id, conversation, "receipt"))), *effects[1:]


class _WithReceipt:
    """Stands in for the recipient of a command, to carry a receipt for it."""

    def __init__(self, command: TakesReceipt) -> None:
        self._command, self.receipt = command, Receipt()

    def tell(self, message: object) -> None:
        if isinstance(message, answers.Done | answers.Refused):
            message = replace(message, command=self._command)
        answer(self._command, message)


def with_receipt(command: TakesReceipt) -> TakesReceipt:
    """The command in a form that takes effect once, however often that is sent."""
    return command if receipt_of(command) else replace(command, reply_to=_WithReceipt(command))


def receipt_of(command: object) -> Receipt | None:
    receipt = getattr(getattr(command, "reply_to", None), "receipt", None)
    return receipt if isinstance(receipt, Receipt) else None


def applied(command: TakesReceipt) -> object:
    """The answer to a command whose receipt is in the store."""
    match command:
        case Decide(approval_id):
            return answers.Decided(approval_id, "applied")
        case Deliver(tool_use_id):
            return answers.Delivered(tool_use_id, "applied")
    return answers.Done(command)


class RepeatableStop(Stop, frozen=True):
    """A `Stop` that is answered with `Done` once it is stored.

    With `run_ids`, it cancels only those runs and any that were `accepted_before` a time.
    """

    reply_to: Recipient | None = None
    run_ids: tuple[str, ...] | None = None
    accepted_before: float | None = None

    @classmethod
    def of(cls, stop: Stop) -> "RepeatableStop":
        return stop if isinstance(stop, cls) else cls(stop.conversation, stop.run_id)

    def only(self, run_ids: tuple[str, ...], before: float | None = None) -> "RepeatableStop":
        """Keep it from cancelling later prompts, unless it is limited already."""
        if self.run_id or is_limited(self):
            return self
        return replace(self, run_ids=run_ids, accepted_before=before)

    def targets(self, earlier: tuple[str, ...], state: Conversation) -> Sequence[str | None]:
        """The `run_id` of each plain `Stop` that it stands for, given the `earlier` runs.

        The current run goes last, or the next would start. Those that have joined end with it.
        """
        if self.run_ids is None:
            return [self.run_id]
        joined = {each.spec.run_id for each in state.queue if each.progress.host}
        current = state.run.spec.run_id if state.run else None
        run_ids = [each for each in (*self.run_ids, *earlier) if each not in joined]
        return sorted(run_ids, key=lambda run_id: run_id == current)


def is_limited(stop: Stop) -> bool:
    return isinstance(stop, RepeatableStop) and stop.run_ids is not None
