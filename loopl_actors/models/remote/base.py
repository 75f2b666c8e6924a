"""What the models behind an HTTP API share: keys, connections, limits and the course of a reply."""

import asyncio
import contextlib
import os
import re
from abc import abstractmethod
from collections.abc import AsyncGenerator, Iterator, Mapping
from dataclasses import dataclass
from types import ModuleType
from typing import Any, ClassVar, Protocol
from urllib.parse import urlsplit

import msgspec
from msgspec.structs import replace

from loopl_actors.extras import require
from loopl_actors.models.remote import history
from loopl_actors.models.remote.dispatch import Dispatcher
from loopl_actors.models.remote.http import bounding
from loopl_actors.models.remote.http_errors import REMEDIES, StatusError, classify
from loopl_actors.models.remote.limits import ServerLimits
from loopl_actors.models.remote.schemas import portable
from loopl_actors.models.remote.truncation import TruncationDetector
from loopl_actors.protocol.config import require_positive
from loopl_actors.protocol.content import Message, TextBlock, checked
from loopl_actors.protocol.errors import (
    ContextWindowOverflowError,
    LooplError,
    ModelUnavailableError,
    RequestRejectedError,
)
from loopl_actors.protocol.model import Model, ModelRequest
from loopl_actors.protocol.stream import (
    ContentBlockStart,
    ContentBlockStop,
    MessageStart,
    MessageStop,
    Metadata,
    StreamEvent,
)
from loopl_actors.protocol.vision import images_in, text_only

CONNECT_TIMEOUT_S = 10
LIMITS_TIMEOUT_S = 5
# How often a server that gives replies, but is too busy or slow to state its limits, is asked.
LIMITS_TRIES = 3
# The context length until the server has been asked. A low guess would cut a stored window.
NOT_YET_KNOWN = 2**24
# Any other header of an SDK may come from the environment, and so is for its vendor alone.
PUBLIC_HEADERS = re.compile(r"host|accept(-encoding)?|content-\w+|user-agent|anthropic-version")
ANSWER_IN_JSON = (
    "Your final answer must be data that fits this JSON Schema: {}\n"
    "Write the data as JSON alone, not the schema, and with no code fence."
)
# What JSON raises when it has another shape than its reader expects.
WRONG_SHAPE = (AttributeError, KeyError, TypeError)


class Reader(Protocol):
    """Turns the chunks of one reply into stream events."""

    # The characters of the reply so far, whether they were passed on or are held back.
    chars: int

    def feed(self, chunk: Any) -> Iterator[StreamEvent]: ...

    def end(self, cut: bool) -> Iterator[StreamEvent]:
        """The rest of the reply. With `cut`, it ends as if it had reached the output limit."""


@dataclass
class _Session:
    """What belongs to one event loop. `closer` closes the client when the loop's tasks end."""

    client: Any
    closer: asyncio.Task[None]
    limits_request: asyncio.Task[None] | None = None


class RemoteModel(Model):
    """A model that streams over HTTP. It holds no thread, and may serve several supervisors.

    Without `base_url`, that is the vendor's API. A key from the environment is used there alone.
    `timeout` is the longest silence in seconds, and `params` is added to each request's body.
    Unless `vision` is given, the model is taken to see until its server says that it does not.
    """

    # The SDK's module, which in capitals also starts the names of its environment variables.
    provider: ClassVar[str]
    vendor_url: ClassVar[str]
    vendor_context_length: ClassVar[int] = Model.context_length
    event_ends: ClassVar[tuple[bytes, ...]]
    remedies: ClassVar[Mapping[int, str]] = REMEDIES
    path: str
    # Whether the API wants the ids of calls to differ in a whole request, and not just in a turn.
    ids_span_turns = False
    # How the API says that it will not take back reasoning that it signed.
    refuses_reasoning: re.Pattern[str] | None = None
    # How a server says that it lacks a field for which `_body` has a placeholder, by that field.
    missing_fields: Mapping[str, re.Pattern[str]] = {}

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
        vision: bool | None = None,
    ) -> None:
        if not (isinstance(name, str) and name.strip()):
            raise ValueError(f"{type(self).__name__} needs the name that the server knows it by")
        self.name, self.max_tokens, self.timeout = name, max_tokens, timeout
        self.context_length = NOT_YET_KNOWN if context_length is None else context_length
        require_positive(self, "context_length", "max_tokens", whole=True)
        require_positive(self, "timeout")
        self._params: dict[str, Any] = checked(dict(params or {}), dict[str, Any], "params")
        self._check_params()
        self._temperature = checked(temperature, float | None, "temperature")
        self._sdk = require(self.provider, type(self).__name__)
        self.base_url = self._address(base_url).strip().rstrip("/")
        self._at_vendor = _origin(self.base_url) == _origin(self.vendor_url)
        self._key = self._find_key(api_key)
        self._given_context_length, self._limits = context_length, ServerLimits()
        self._given_vision = checked(vision, bool | None, "vision")
        self.vision = vision is not False
        self._tries_left = LIMITS_TRIES
        self._required_fields: frozenset[str] = frozenset()
        self._truncation = TruncationDetector()
        self._sessions: dict[asyncio.AbstractEventLoop, _Session] = {}

    @abstractmethod
    def _new_client(self) -> Any: ...

    @abstractmethod
    def _chunks(self, body: dict[str, Any]) -> AsyncGenerator[Any, None]:
        """Send a request. Raises `StatusError`, `OSError`, or `ValueError` for a bad reply."""

    @abstractmethod
    async def _fetch_limits(self) -> ServerLimits:
        """Raises what `_chunks` does."""

    @abstractmethod
    def _body(self, request: ModelRequest) -> dict[str, Any]: ...

    @abstractmethod
    def _reader(self) -> Reader: ...

    def _check_params(self) -> None:
        """Raise `ValueError` for `params` that would break what the loop relies on."""

    def _address(self, given: str | None) -> str:
        return given or os.environ.get(f"{self.provider.upper()}_BASE_URL") or self.vendor_url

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
        names = {history.safe_name(tool.name): tool.name for tool in request.tools}
        stamp = history.stamp_of(self.base_url, self.path, self.name)
        is_call, dispatcher = False, Dispatcher(request)
        request = dispatcher.request
        yield MessageStart()
        await self._learn_limits()
        try:
            async with contextlib.aclosing(self._reply(self._prepared(request, stamp))) as events:
                async for event in events:
                    if isinstance(event, ContentBlockStart):
                        is_call = event.kind == "tool_use"
                        event = replace(event, name=names.get(event.name, event.name))
                    elif isinstance(event, ContentBlockStop) and (is_call or event.signature):
                        event = ContentBlockStop(stamp + event.signature)
                    for each in dispatcher.unwrap(event):
                        yield each
            return
        except (StatusError, OSError, ValueError) as error:
            fault = classify(error, self.base_url, self._key, self.timeout, self.remedies)
            self._review_limits(error, fault)
        # Raised out here, so that it does not lead to the SDK's error, which holds the key.
        if fault:
            raise fault
        yield MessageStop("content_filtered")

    def _prepared(self, request: ModelRequest, stamp: str) -> ModelRequest:
        messages = history.prepared(request.messages, stamp, self.ids_span_turns)
        tools = tuple(replace(t, input_schema=portable(t.input_schema)) for t in request.tools)
        return _completed(replace(request, messages=messages, tools=tools))

    async def _reply(self, request: ModelRequest) -> AsyncGenerator[StreamEvent, None]:
        """Send the request, and send it again if the server refuses a part that can be changed.

        A missing field gets a placeholder and images become notes, in later requests too. Signed
        reasoning may be refused once the window is cut, or under another key. It is then left out,
        and the reply is marked to keep it out.
        """
        mark: list[StreamEvent] = []
        while True:
            sees, required = self.vision, self._required_fields
            sent = request if sees else text_only(request)
            try:
                async with contextlib.aclosing(self._events(sent)) as events:
                    async for event in events:
                        while mark:
                            yield mark.pop(0)
                        yield event
                return
            except StatusError as error:
                missing = {key for key, said in self.missing_fields.items() if error.rejects(said)}
                bare = replace(request, messages=history.without_reasoning(request.messages))
                if missing - required:
                    self._required_fields |= missing
                elif error.rejects(self.refuses_reasoning) and request != bare:
                    request = bare
                    mark = [ContentBlockStart("reasoning"), ContentBlockStop(history.FRESH_START)]
                elif error.refuses_images and images_in(sent.messages) and not self._given_vision:
                    self.vision = False
                else:
                    raise

    async def _events(self, request: ModelRequest) -> AsyncGenerator[StreamEvent, None]:
        body = _merged({"model": self.name, "stream": True, **self._body(request)}, self._params)
        reader = self._reader()
        async with contextlib.aclosing(self._chunks(body)) as chunks:
            while not (cut := reader.chars > request.max_reply_chars):
                # The socket's own timeout would be kept alive by pings.
                async with asyncio.timeout(self.timeout):
                    chunk = await anext(chunks, None)
                if chunk is None:
                    break
                try:
                    events = list(reader.feed(chunk))
                except WRONG_SHAPE as error:
                    raise ValueError(f"a chunk has an unknown shape: {error}") from None
                for event in events:
                    yield event
        self._guess_limits()
        for event in reader.end(cut):
            if isinstance(event, Metadata) and not self._at_vendor:
                tokens = event.usage.input_tokens if event.usage else 0
                await self._check_truncation(request, tokens, reader)
            yield event

    def _full_context_length(self) -> int:
        """The lesser of what the user and the server say, or a guess if neither does."""
        stated = filter(None, (self._given_context_length, self._limits.context_length))
        guess = self.vendor_context_length if self._at_vendor else Model.context_length
        return min(stated, default=guess)

    async def _learn_limits(self) -> None:
        """Requests that start together wait for one question."""
        if self._tries_left:
            session = self._session()
            if session.limits_request is None or session.limits_request.done():
                session.limits_request = asyncio.create_task(self._ask_limits())
            await asyncio.shield(session.limits_request)

    async def _ask_limits(self) -> None:
        """Never fails: if something is wrong with the server, the request that follows says so."""
        try:
            async with asyncio.timeout(min(LIMITS_TIMEOUT_S, self.timeout)):
                self._adopt(await self._fetch_limits())
        except (StatusError, OSError, ValueError, *WRONG_SHAPE) as error:
            if isinstance(error, OSError) or getattr(error, "is_transient", False):
                self._tries_left = max(self._tries_left - 1, 0)
                return
        self._tries_left = 0

    def _guess_limits(self) -> None:
        """The server has the model. If it is not going to state a length, a guess has to do."""
        if not self._tries_left:
            self.context_length = min(self.context_length, self._full_context_length())

    def _review_limits(self, error: Exception, fault: LooplError | None) -> None:
        """After a failure, ask again if the server may have been restarted, or was not ready."""
        overflowed = isinstance(fault, ContextWindowOverflowError)
        rejected = isinstance(fault, RequestRejectedError)
        if overflowed or rejected:
            self._guess_limits()
        unstated = self._limits == ServerLimits()
        if overflowed or isinstance(error, OSError) or (unstated and not rejected):
            self._tries_left = LIMITS_TRIES

    def _adopt(self, limits: ServerLimits) -> None:
        if limits not in (self._limits, ServerLimits()):
            self._limits = limits
            if self._given_vision is None and limits.vision is not None:
                self.vision = limits.vision
            self.context_length = self._full_context_length()

    async def _check_truncation(self, request: ModelRequest, tokens: int, reader: Reader) -> None:
        """Raise an overflow if the server counted so few `tokens` that it must have dropped some.

        The loop then discards the reply, and cuts the window in a way that keeps the task.
        """
        if self._truncation.dropped(request, tokens):
            self.context_length = self._truncation.context_length(below=self.context_length)
            raise self._dropped()
        # A larger count shows that an earlier guess was too low.
        self.context_length = max(self.context_length, min(tokens, self._full_context_length()))

    def _dropped(self) -> ContextWindowOverflowError:
        return ContextWindowOverflowError(
            f"the server dropped part of the request, and seems to keep {self.context_length:,} "
            "tokens; give it a longer context"
        )

    def _client(self) -> Any:
        return self._session().client

    def _session(self) -> _Session:
        async def close_at_end(client: Any) -> None:
            try:
                await loop.create_future()
            finally:
                del self._sessions[loop]
                await client.close()

        if (loop := asyncio.get_running_loop()) not in self._sessions:
            client = self._new_client()
            self._sessions[loop] = _Session(client, loop.create_task(close_at_end(client)))
        return self._sessions[loop]

    def _http_options(self, httpx: ModuleType) -> dict[str, Any]:
        """For a client of `httpx` or `httpx2`. A redirect could lead the key away."""
        return {
            "follow_redirects": False,
            "timeout": httpx.Timeout(None, connect=CONNECT_TIMEOUT_S),
            "limits": httpx.Limits(max_connections=None, max_keepalive_connections=20),
            "event_hooks": {
                "request": [] if self._at_vendor else [self._strip_private_headers],
                "response": [bounding(httpx, self.event_ends)],
            },
        }

    async def _strip_private_headers(self, request: Any) -> None:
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


def _merged(body: dict[str, Any], params: dict[str, Any]) -> dict[str, Any]:
    """An object in `params` adds to the body's of the same name. `None` removes a field."""
    merged = body | params
    for key, value in params.items():
        if isinstance(value, dict) and isinstance(body.get(key), dict):
            merged[key] = _merged(body[key], value)
    return {key: value for key, value in merged.items() if value is not None}


def _completed(request: ModelRequest) -> ModelRequest:
    """Asks in words for what these APIs cannot be relied on for: a schema, or more of a reply."""
    prompt, messages = request.system_prompt, request.messages
    if request.output_schema is not None:
        schema = msgspec.json.encode(request.output_schema).decode()
        prompt += f"\n\n{ANSWER_IN_JSON.format(schema)}"
    if messages and messages[-1].role == "assistant":
        messages += (Message("user", [TextBlock("Continue from where you stopped.")]),)
    return replace(request, system_prompt=prompt.strip(), messages=messages)
