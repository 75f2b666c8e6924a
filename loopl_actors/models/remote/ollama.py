"""Ollama's own API, in which a request sets the context length."""

import contextlib
import json
import os
import re
from collections.abc import AsyncGenerator, AsyncIterator, Iterator, Mapping, Sequence
from typing import Any, ClassVar

import msgspec

from loopl_actors.models.remote.base import RemoteModel
from loopl_actors.models.remote.history import safe_name
from loopl_actors.models.remote.http_errors import REMEDIES, StatusError
from loopl_actors.models.remote.limits import ServerLimits, first_count
from loopl_actors.models.remote.schemas import enforced_schema, function_of
from loopl_actors.protocol import stream
from loopl_actors.protocol.content import Message, ReasoningBlock
from loopl_actors.protocol.image import Image
from loopl_actors.protocol.model import Model, ModelRequest

# The field that holds reasoning, and the signature of a block that came in it.
THINKING = "thinking"


class OllamaModel(RemoteModel):
    """A model that Ollama has pulled. Without `base_url`, the server is found as `ollama` finds it.

    The context is `context_length`, or else the `num_ctx` of the model's Modelfile, or else 8,192
    tokens, and no more than the model was trained on.
    """

    provider = "ollama"
    vendor_url = "https://ollama.com"
    event_ends = (b"\n",)
    remedies: ClassVar[Mapping[int, str]] = REMEDIES | {
        404: "check the name against `ollama list`, or fetch the model with `ollama pull`"
    }
    path = "/api/chat"

    def _check_params(self) -> None:
        options = self._params.get("options", {})
        if not isinstance(options, dict) or "num_ctx" in options:
            raise ValueError(
                "params takes an object of options, with no num_ctx; use context_length"
            )

    def _address(self, given: str | None) -> str:
        from ollama._client import _parse_host

        host = (given or os.environ.get("OLLAMA_HOST", "")).strip()
        # The client would drop a password or a query, which our own check is there to refuse.
        if not re.search("[@?]", host):
            with contextlib.suppress(ValueError):
                host = _parse_host(host)
        return re.sub(r"/(v1|api)$", "", host)

    def _new_client(self) -> Any:
        import httpx

        headers = {"authorization": f"Bearer {self._key}"} if self._key else None
        return self._sdk.AsyncClient(self.base_url, headers=headers, **self._http_options(httpx))

    async def _chunks(self, body: dict[str, Any]) -> AsyncGenerator[Any, None]:
        # The client's `chat` cannot turn truncation off, drops what is nested in a schema, and
        # takes U+0085 in a reply for the end of a line. So only its connection is used.
        with self._plain_errors():
            async with self._client()._client.stream("POST", self.path, json=body) as response:
                if not response.is_success:
                    await response.aread()
                    said = self._sdk.ResponseError(response.text).error
                    raise StatusError(response.status_code, said, response.headers)
                async for line in _lines(response.aiter_bytes()):
                    if (chunk := json.loads(line)).get("error"):
                        raise StatusError(200, chunk)
                    yield chunk

    async def _fetch_limits(self) -> ServerLimits:
        with self._plain_errors():
            shown = await self._client().show(self.name)
        info = shown.modelinfo or {}
        trained = first_count(info.get(f"{info.get('general.architecture')}.context_length"))
        own = re.search(r"^num_ctx +([1-9]\d*)$", shown.parameters or "", re.M)
        wanted = self._given_context_length or (int(own[1]) if own else Model.context_length)
        vision = "vision" in shown.capabilities if shown.capabilities else None
        return ServerLimits(min(wanted, trained or wanted), vision=vision)

    @contextlib.contextmanager
    def _plain_errors(self) -> Iterator[None]:
        import httpx

        try:
            yield
        except httpx.RequestError as error:
            raise ConnectionError(error) from error
        except self._sdk.ResponseError as error:
            raise StatusError(error.status_code, error.error) from None
        except (AttributeError, TypeError) as error:
            raise ValueError("it has an unknown shape") from error

    def _reader(self) -> "_Reader":
        return _Reader()

    def _body(self, request: ModelRequest) -> dict[str, Any]:
        system = [{"role": "system", "content": request.system_prompt}]
        names: dict[str, str] = {}
        turns = [turn for message in request.messages for turn in _turns(message, names)]
        tools = [{"type": "function", "function": function_of(tool)} for tool in request.tools]
        options = {
            "num_ctx": self._full_context_length(),
            "num_predict": self.max_tokens,
            "temperature": self._temperature,
        }
        return {
            "messages": system + turns if request.system_prompt else turns,
            "tools": tools or None,
            "format": enforced_schema(request),
            "options": {key: value for key, value in options.items() if value is not None},
            # Otherwise it makes room by dropping the oldest text, which is the task.
            "truncate": False,
            "shift": False,
        }


async def _lines(pieces: AsyncIterator[bytes]) -> AsyncIterator[bytes]:
    rest = b""
    async for piece in pieces:
        *lines, rest = (rest + piece).split(b"\n")
        for line in filter(bytes.strip, lines):
            yield line
    if rest.strip():
        yield rest


def _turns(message: Message, names: dict[str, str]) -> Iterator[dict[str, Any]]:
    """`names` collects the name of each call by its id, since a result has to repeat it."""
    for result in message.tool_results:
        call = {"tool_call_id": result.tool_use_id, "tool_name": names.get(result.tool_use_id, "")}
        yield {"role": "tool", "content": result.marked, **call, **_images(result.images)}
    turn: dict[str, Any] = {"role": message.role, "content": message.text}
    turn |= _images([block for block in message.content if isinstance(block, Image)])
    for use in message.tool_uses:
        names[use.id] = safe_name(use.name)
        function = {"name": names[use.id], "arguments": use.arguments}
        turn.setdefault("tool_calls", []).append({"id": use.id, "function": function})
    for block in message.content:
        if isinstance(block, ReasoningBlock) and block.signature == THINKING:
            turn[THINKING] = turn.get(THINKING, "") + block.text
    if message.text or "images" in turn or not message.tool_results:
        yield turn


def _images(images: Sequence[Image]) -> dict[str, list[str]]:
    return {"images": [image.base64 for image in images]} if images else {}


class _Reader:
    """Each call arrives whole."""

    def __init__(self) -> None:
        self.chars = 0
        self._blocks = stream.BlockWriter(lambda key: THINKING if key == THINKING else "")
        self._called = False
        self._last: dict[str, Any] | None = None

    def feed(self, chunk: Any) -> Iterator[stream.StreamEvent]:
        message = chunk["message"]
        if thought := message.get(THINKING):
            yield from self._write(THINKING, stream.ContentBlockStart("reasoning"), thought)
        if text := message.get("content"):
            yield from self._write("content", stream.ContentBlockStart("text"), text)
        for call in message.get("tool_calls") or ():
            function, self._called = call["function"], True
            start = stream.ContentBlockStart("tool_use", function["name"], call.get("id") or "")
            arguments = msgspec.json.encode(function.get("arguments") or {}).decode()
            yield from self._write(object(), start, arguments)
        if chunk.get("done"):
            self._last = chunk

    def _write(
        self, key: object, start: stream.ContentBlockStart, text: str
    ) -> Iterator[stream.StreamEvent]:
        self.chars += len(start.name) + len(text)
        yield from self._blocks.enter(key, start)
        yield stream.ContentBlockDelta(text)

    def end(self, cut: bool) -> Iterator[stream.StreamEvent]:
        last = {"done_reason": "length"} if cut else self._last
        if last is None or last.get("done_reason") not in ("stop", "length"):
            raise ConnectionError("the reply broke off")
        yield from self._blocks.close()
        if last["done_reason"] == "length":
            yield stream.MessageStop("max_tokens")
        else:
            yield stream.MessageStop("tool_use" if self._called else "end_turn")
        read, written = (int(last.get(key) or 0) for key in ("prompt_eval_count", "eval_count"))
        yield stream.Metadata(stream.Usage(read, written) if read or written else None)
