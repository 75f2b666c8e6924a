"""Puts in order the blocks of a reply whose server opens one before it closes the last."""

from collections.abc import Hashable, Iterator

import msgspec

from loopl_actors.protocol import stream


class OpenBlock(msgspec.Struct, eq=False):
    start: stream.ContentBlockStart
    unsent: list[str] = []
    signature: str = ""
    stopped: bool = False


class BlockQueue(dict[Hashable, OpenBlock]):
    """The blocks that are not yet passed on in full, oldest first, by the server's key for each."""

    def __init__(self) -> None:
        self._writer = stream.BlockWriter(lambda block: block.signature)

    def flush(self, ended: bool = False) -> Iterator[stream.StreamEvent]:
        """What can be passed on now. Once the reply has `ended`, that is everything."""
        while self:
            key, block = next(iter(self.items()))
            yield from self._writer.enter(block, block.start)
            if text := "".join(block.unsent):
                yield stream.ContentBlockDelta(text)
            block.unsent.clear()
            if not (block.stopped or ended):
                return
            del self[key]
            yield from self._writer.close()
