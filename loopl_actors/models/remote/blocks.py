"""Puts in order the blocks of a reply whose server opens one before it closes the last."""

from collections.abc import Hashable, Iterator

import msgspec

from loopl_actors.protocol import stream


class OpenBlock(msgspec.Struct):
    start: stream.ContentBlockStart
    unsent: list[str] = []
    signature: str = ""
    started: bool = False
    stopped: bool = False


class BlockQueue(dict[Hashable, OpenBlock]):
    """The blocks that are not yet passed on in full, oldest first, by the server's key for each."""

    def flush(self, ended: bool = False) -> Iterator[stream.StreamEvent]:
        """What can be passed on now. Once the reply has `ended`, that is everything."""
        while self:
            key, block = next(iter(self.items()))
            if not block.started:
                block.started = True
                yield block.start
            if text := "".join(block.unsent):
                yield stream.ContentBlockDelta(text)
            block.unsent.clear()
            if not (block.stopped or ended):
                return
            del self[key]
            yield stream.ContentBlockStop(block.signature)
