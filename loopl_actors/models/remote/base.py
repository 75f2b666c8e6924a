"""What the models behind an HTTP API share: keys, connections, limits and names."""

import asyncio
import contextlib
import os
import re
import zlib
from abc import abstractmethod
from collections.abc import AsyncGenerator, Iterable, Iterator, Mapping
from typing import Any, ClassVar, Protocol
from urllib.parse import urlsplit

import msgspec
from msgspec.structs import replace

from loopl_actors.extras import require
from loopl_actors.models.remote.http_errors import classify
from loopl_actors.models.remote.schemas import portable
from loopl_actors.models.remote.truncation import TruncationDetector
from loopl_actors.protocol.config import require_positive
from loopl_actors.protocol.content import Block, Message, TextBlock, ToolResult, ToolUse, checked
from loopl_actors.protocol.errors import ContextWindowOverflowError, ModelUnavailableError
from loopl_actors.protocol.model import Model, ModelRequest
from loopl_actors.protocol.stream import (
    ContentBlockStart,
    MessageStart,
    MessageStop,
    Metadata,
    StreamEvent,
)
from loopl_actors.protocol.tool import portable_name

CONNECT_TIMEOUT_S = 10
# Any other header of an SDK may come from the environment, and so is for its vendor alone.
PUBLIC_HEADERS = re.compile(r"host|accept(-encoding)?|content-\w+|user-agent|anthropic-version")
ANSWER_IN_JSON = (
    "Your final answer must be data that fits this JSON Schema: {}\n"
    "Write the data as JSON alone, not the schema, and with no code fence."
)


class Reader(Protocol):
    """Turns the chunks of one reply into stream events."""

    # The characters of the reply so far, whether they were passed on or are held back.
    chars: int

    def feed(self, chunk: Any) -> Iterator[StreamEvent]: ...

    def end(self, cut: bool) -> Iterator[StreamEvent]:
        """The rest of the reply. With `cut`, it ends as if it had reached the output limit."""


class RemoteModel(Model):
    """A model that streams over HTTP. It holds no thread, and may serve several supervisors.

    Without `base_url`, that is the vendor's API. A key from the environment is used there alone.
    `timeout` is the longest silence in seconds, and `params` is added to each request's body.
    """

    # The SDK's module, which in capitals also starts the names of its environment variables.
    provider: ClassVar[str]
    vendor_url: ClassVar[str]
    vendor_context_length: ClassVar[int]
    path: ClassVar[str]
    # Whether the API wants the ids of calls to differ in a whole request, and not just in a turn.
    ids_span_turns: ClassVar[bool] = False

    def __init__(
        self,
        name: str,
        *,
        base_url: str | None = None,
        api_key: str | None = None,
        context_length: int | None = None,
        max_tokens: int | None = None,
        temperature: float | None = None,
        timeout: float = 600,
        params: Mapping[str, Any] | None = None,
    ) -> None:
        if not (isinstance(name, str) and name.strip()):
            raise ValueError(f"{type(self).__name__} needs the name that the server knows it by")
        self.name, self.max_tokens, self.timeout = name, max_tokens, timeout
        url = base_url or os.environ.get(f"{self.provider.upper()}_BASE_URL") or self.vendor_url
        self.base_url = url.strip().rstrip("/")
        self._at_vendor = _origin(self.base_url) == _origin(self.vendor_url)
        usual = self.vendor_context_length if self._at_vendor else Model.context_length
        self.context_length = usual if context_length is None else context_length
        self._stated_context_length = context_length
        self._truncation = TruncationDetector()
        require_positive(self, "context_length", "max_tokens", whole=True)
        require_positive(self, "timeout")
        self._params: dict[str, Any] = checked(dict(params or {}), dict[str, Any], "params")
        if temperature is not None:
            self._params["temperature"] = checked(temperature, float, "temperature")
        self._sdk = require(self.provider, type(self).__name__)
        self._key = self._find_key(api_key)
        self._clients: dict[asyncio.AbstractEventLoop, tuple[Any, asyncio.Task[None]]] = {}

    @abstractmethod
    def _new_client(self, **options: Any) -> Any: ...

    @abstractmethod
    def _body(self, request: ModelRequest) -> dict[str, Any]: ...

    @abstractmethod
    def _reader(self) -> Reader: ...

    def _find_key(self, given: str | None) -> str:
        variable = f"{self.provider.upper()}_API_KEY"
        key = (given or (os.environ.get(variable, "") if self._at_vendor else "")).strip()
        if self._at_vendor and not key:
            raise ModelUnavailableError(
                f"{self.name} needs a key: set {variable}, or give the base URL of your own server"
            )
        if not (key.isascii() and key.isprintable()):
            raise ValueError("the API key is not one line of ASCII; copy it again")
        return key

    async def stream(self, request: ModelRequest) -> AsyncGenerator[StreamEvent, None]:
        names = {safe_name(tool.name): tool.name for tool in request.tools}
        yield MessageStart()
        try:
            async with contextlib.aclosing(self._events(self._prepared(request))) as events:
                async for event in events:
                    if isinstance(event, ContentBlockStart) and event.name in names:
                        event = replace(event, name=names[event.name])
                    yield event
            return
        except (self._sdk.APIError, OSError, ValueError) as error:
            fault = classify(error, self._sdk, self.base_url, self._key, self.timeout)
        # Raised out here, so that it does not lead to the SDK's error, which holds the key.
        if fault:
            raise fault
        yield MessageStop("content_filtered")

    def _prepared(self, request: ModelRequest) -> ModelRequest:
        messages = tuple(_with_provider_ids(request.messages, self.ids_span_turns))
        tools = tuple(replace(t, input_schema=portable(t.input_schema)) for t in request.tools)
        return _completed(replace(request, messages=messages, tools=tools))

    async def _events(self, request: ModelRequest) -> AsyncGenerator[StreamEvent, None]:
        body = {"model": self.name, "stream": True, **self._body(request), **self._params}
        async with asyncio.timeout(self.timeout):
            chunks = await self._client().post(
                self.path,
                body={key: value for key, value in body.items() if value is not None},
                cast_to=object,
                stream=True,
                stream_cls=self._sdk.AsyncStream[object],
            )
        reader = self._reader()
        async with chunks:
            if "event-stream" not in chunks.response.headers.get("content-type", "event-stream"):
                raise ValueError("it is not a stream of events")
            while not (cut := reader.chars > request.max_reply_chars):
                # The socket's own timeout would be kept alive by pings.
                async with asyncio.timeout(self.timeout):
                    chunk = await anext(chunks, None)
                if chunk is None:
                    break
                try:
                    events = list(reader.feed(chunk))
                except (AttributeError, KeyError, TypeError) as error:
                    raise ValueError(f"a chunk has an unknown shape: {error}") from None
                for event in events:
                    yield event
        for event in reader.end(cut):
            if isinstance(event, Metadata) and not self._at_vendor:
                await self._check_whole(
                    request, event.usage.input_tokens if event.usage else 0, reader
                )
            yield event

    async def _check_whole(self, request: ModelRequest, tokens: int, reader: Reader) -> None:
        """Raise an overflow if the server counted so few `tokens` that it must have dropped some.

        The loop then discards the reply, and cuts the window in a way that keeps the task.
        """
        if self._truncation.dropped(request, tokens):
            self.context_length = self._truncation.context_length(below=self.context_length)
            raise self._dropped()
        # A larger count shows that an earlier guess was too low.
        most = self._stated_context_length or Model.context_length
        self.context_length = max(self.context_length, min(tokens, most))

    def _dropped(self) -> ContextWindowOverflowError:
        return ContextWindowOverflowError(
            f"the server dropped part of the request, and seems to keep {self.context_length:,} "
            "tokens; give it a longer context"
        )

    def _client(self) -> Any:
        """Connections belong to an event loop, and close when its tasks are cancelled."""
        import httpx2

        from loopl_actors.models.remote.http import bound

        async def keep() -> None:
            try:
                await loop.create_future()
            finally:
                del self._clients[loop]
                await client.close()

        if (loop := asyncio.get_running_loop()) not in self._clients:
            # Unlike the SDK's own, this client follows no redirect, which could lead the key away.
            http = httpx2.AsyncClient(
                limits=httpx2.Limits(max_connections=None, max_keepalive_connections=20),
                event_hooks={
                    "request": [] if self._at_vendor else [self._keep_secrets],
                    "response": [bound],
                },
            )
            client = self._new_client(
                base_url=self.base_url,
                api_key=self._key or "none",
                max_retries=0,
                timeout=httpx2.Timeout(None, connect=CONNECT_TIMEOUT_S),
                http_client=http,
            )
            self._clients[loop] = client, loop.create_task(keep())
        return self._clients[loop][0]

    async def _keep_secrets(self, request: Any) -> None:
        for header in [name for name in request.headers if not PUBLIC_HEADERS.fullmatch(name)]:
            del request.headers[header]
        if self._key:
            request.headers["authorization"] = f"Bearer {self._key}"


def _origin(url: str) -> tuple[str, str, int | None]:
    with contextlib.suppress(ValueError):
        parts = urlsplit(url)
        bare = "@" not in parts.netloc and not parts.query
        if parts.scheme in ("http", "https") and parts.hostname and bare:
            return parts.scheme, parts.hostname, parts.port or 443
    raise ValueError("base_url must look like http://HOST:PORT/PATH, with no password or query")


def _with_provider_ids(messages: Iterable[Message], span_turns: bool) -> Iterator[Message]:
    """Each call and its result under the id that the provider gave, unless that is taken."""
    sent: dict[str, str] = {}
    taken: set[str] = set()

    def renamed(block: Block) -> Block:
        if isinstance(block, ToolUse):
            free = block.provider_id and block.provider_id not in taken
            sent[block.id] = block.provider_id if free else block.id
            taken.add(sent[block.id])
            return replace(block, id=sent[block.id])
        if isinstance(block, ToolResult) and block.tool_use_id in sent:
            return replace(block, tool_use_id=sent[block.tool_use_id])
        return block

    for message in messages:
        if not span_turns:
            taken.clear()
        yield Message(message.role, [renamed(block) for block in message.content])


def _completed(request: ModelRequest) -> ModelRequest:
    """Asks in words for what these APIs cannot be relied on for: a schema, or more of a reply."""
    prompt, messages = request.system_prompt, request.messages
    if request.output_schema is not None:
        schema = msgspec.json.encode(request.output_schema).decode()
        prompt += f"\n\n{ANSWER_IN_JSON.format(schema)}"
    if messages and messages[-1].role == "assistant":
        messages += (Message("user", [TextBlock("Continue from where you stopped.")]),)
    return replace(request, system_prompt=prompt.strip(), messages=messages)


def safe_name(name: str) -> str:
    """A name or an id that both APIs take. Different ones stay different."""
    if name and portable_name(name) == name:
        return name
    return f"{portable_name(name)[:55]}_{zlib.crc32(name.encode()):08x}"
