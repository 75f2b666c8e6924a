"""The model of a scenario."""

import copy
import itertools
from collections.abc import AsyncIterator
from typing import Any, Self

from msgspec.structs import replace

from loopl_actors.protocol import stream
from loopl_actors.protocol.content import ReasoningBlock, ToolUse
from loopl_actors.protocol.model import Model, ModelRequest
from loopl_actors.testing.scenario.doubles.playback import Playback
from loopl_actors.testing.scenario.script import Turn
from loopl_actors.testing.scripted_model import play


class ModelDouble(Model):
    """Plays the file's turns in order. It keeps its place when the supervisor restarts."""

    # Scenario files refer to calls as c1, c2 and so on, so the loop must keep those ids.
    unique_call_ids = True

    def __init__(self, playback: Playback) -> None:
        self._playback, self._spec = playback, playback.scenario.spec
        self.context_length, self.vision = self._spec.context_length, self._spec.vision
        self._chosen: str | None = None
        self.unplayed = [turn for turn in reversed(self._spec.model) if turn.times]
        self._call_ids = (f"c{number}" for number in itertools.count(1))

    def named(self, name: str) -> Self:
        """The model of this name in the file's `models`, which shares the turns."""
        other, script = copy.copy(self), self._spec.models[name]
        other._chosen = name
        other.context_length, other.vision = script.context_length, script.vision
        return other

    async def stream(self, request: ModelRequest) -> AsyncIterator[Any]:
        pause = self._playback.scheduler.pause_async
        await pause()
        asked = self._playback.trace.of_request(request)
        self._playback.note("ModelCalled", model=self._chosen, **asked)
        turn = self._next_turn(self._playback.trace.name(request.conversation))
        parts = self._parts(turn)
        for name in turn.fallback:
            yield stream.Fallback(name, "scenario")
        if turn.loading is not None:
            yield stream.Loading("load", "scenario", 0)
            await pause(turn.loading)
            yield stream.Loading("load", "scenario", 1)
        await pause(turn.prefill)
        for event in play(parts):
            if isinstance(event, stream.MessageStop):
                await pause(turn.takes)
                if turn.raises:
                    raise turn.raises.build(turn.retry_after)
            yield event
            if isinstance(event, stream.ContentBlockDelta):
                await pause(0)

    def _next_turn(self, conversation: str) -> Turn:
        for index in reversed(range(len(self.unplayed))):
            if (turn := self.unplayed[index]).conversation in (None, conversation):
                left = [replace(turn, times=turn.times - 1)] if turn.times > 1 else []
                self.unplayed[index : index + 1] = left
                return turn
        last = self._spec.model[-1] if self._spec.model else self._spec
        self._playback.faults.append(
            (last.line, f"the model has no turn left for {conversation!r}; add one")
        )
        raise LookupError("the scenario has no turn for this model call")

    def _parts(self, turn: Turn) -> list[Any]:
        calls = [ToolUse(call.name, call.input, next(self._call_ids)) for call in turn.call]
        ending = [turn.usage, turn.stop_reason and stream.MessageStop(turn.stop_reason)]
        return [*map(ReasoningBlock, turn.think), *turn.say, *calls, *filter(None, ending)]
