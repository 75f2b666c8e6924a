"""Reads a streamed reply of the Responses API."""

from collections.abc import Iterator
from typing import Any

from loopl_actors.models.remote.blocks import BlockQueue, OpenBlock
from loopl_actors.models.remote.history import signature_of
from loopl_actors.models.remote.http_errors import StatusError
from loopl_actors.models.remote.openai_chat_stream import usage_of
from loopl_actors.protocol import stream

# Starts a signature that holds, as JSON, the fields of an item that must go back as they came.
ITEM = "item:"
KEPT_FIELDS = {
    "reasoning": ("type", "id", "summary", "content", "encrypted_content"),
    "message": ("type", "id", "phase"),
    "function_call": ("type", "id"),
}
DELTAS = {
    f"response.{kind}.delta"
    for kind in (
        "output_text",
        "refusal",
        "reasoning_text",
        "reasoning_summary_text",
        "function_call_arguments",
    )
}


class EventReader:
    """Text has no signature, so a message's id and phase follow it in an empty reasoning block."""

    def __init__(self) -> None:
        self.chars = 0
        self._blocks = BlockQueue()
        # The items that have had a delta, by their place in the output.
        self._streamed: set[int] = set()
        self._called = self._reasoned = self._refused = False
        self._response: dict[str, Any] | None = None

    def feed(self, chunk: Any) -> Iterator[stream.StreamEvent]:
        kind, index = chunk.get("type"), chunk.get("output_index")
        match kind:
            case "response.output_item.added":
                self._open(index, chunk["item"])
            case "response.output_item.done":
                self._close(index, chunk["item"])
            case "response.reasoning_summary_part.added" if index in self._streamed:
                self._write(index, "\n\n")
            case "response.completed" | "response.incomplete":
                self._response = dict(chunk["response"])
            case "response.failed":
                raise StatusError(200, chunk["response"].get("error"))
            case "error":
                raise StatusError(200, chunk)
            case _ if kind in DELTAS:
                self._write(index, chunk["delta"])
        return self._blocks.flush()

    def _open(self, index: int, item: dict[str, Any]) -> None:
        if index in self._blocks or item["type"] not in KEPT_FIELDS:
            return
        if item["type"] == "function_call":
            start = stream.ContentBlockStart("tool_use", item["name"], item.get("call_id") or "")
            self._called = True
        else:
            start = stream.ContentBlockStart("text" if item["type"] == "message" else "reasoning")
        self._blocks[index] = OpenBlock(start)
        self.chars += 1 + len(start.name) + len(start.tool_use_id)
        if item["type"] == "message":
            self._blocks[index, "fields"] = OpenBlock(stream.ContentBlockStart("reasoning"))

    def _write(self, index: int, text: str) -> None:
        if text and (block := self._blocks.get(index)):
            block.unsent.append(text)
            self._streamed.add(index)
            self.chars += len(text)

    def _close(self, index: int, item: dict[str, Any]) -> None:
        """Only now is encrypted reasoning whole. An item may also come whole, with no deltas."""
        self._open(index, item)
        if index not in self._blocks:
            return
        parts = [*(item.get("summary") or ()), *(item.get("content") or ())]
        self._refused |= any(part.get("type") == "refusal" for part in parts)
        if index not in self._streamed:
            texts = (part.get("text") or part.get("refusal") or "" for part in parts)
            self._write(index, item.get("arguments") or "\n\n".join(texts))
        self._reasoned |= item["type"] == "reasoning"
        if not (self._reasoned or item.get("phase")):
            self._blocks.pop((index, "fields"), None)  # An id goes back only with reasoning.
        signed = self._blocks.get((index, "fields"), self._blocks[index])
        signed.signature = "" if signed.start.kind == "text" else _signature(item)
        signed.stopped = self._blocks[index].stopped = True
        self.chars += len(signed.signature)

    def end(self, cut: bool) -> Iterator[stream.StreamEvent]:
        if self._response is None and not cut:
            raise ConnectionError("the reply broke off")
        yield from self._blocks.flush(ended=True)
        response = self._response or {}
        why = (response.get("incomplete_details") or {}).get("reason")
        if self._refused or why == "content_filter":
            yield stream.MessageStop("content_filtered")
        elif cut or response.get("status") == "incomplete":
            yield stream.MessageStop("max_tokens")
        else:
            yield stream.MessageStop("tool_use" if self._called else "end_turn")
        usage = response.get("usage")
        yield stream.Metadata(usage_of(usage, "input_tokens", "output_tokens") if usage else None)


def _signature(item: dict[str, Any]) -> str:
    """Reasoning that is only an id cannot go back, since the server has stored nothing under it."""
    if item["type"] == "reasoning" and not (item.get("encrypted_content") or item.get("content")):
        return ""
    kept = {key: item[key] for key in KEPT_FIELDS[item["type"]] if item.get(key) is not None}
    return signature_of(ITEM, kept)
