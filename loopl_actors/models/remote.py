"""What the models behind an HTTP API share: keys, connections, errors and names."""

import asyncio
import contextlib
import email.utils
import math
import os
import re
import time
import zlib
from abc import abstractmethod
from collections.abc import AsyncGenerator, Iterator, Mapping
from typing import Any, ClassVar, Protocol
from urllib.parse import urlsplit

import msgspec
from msgspec.structs import replace

from loopl_actors.extras import require
from loopl_actors.protocol.config import require_positive
from loopl_actors.protocol.content import Message, TextBlock, checked, clip
from loopl_actors.protocol.errors import (
    ContextWindowOverflowError,
    LooplError,
    ModelThrottledError,
    ModelUnavailableError,
    describe,
)
from loopl_actors.protocol.model import Model, ModelRequest
from loopl_actors.protocol.stream import ContentBlockStart, MessageStart, MessageStop, StreamEvent

CONNECT_TIMEOUT_S = 10
# Any other header of an SDK may come from the environment, and so is for its vendor alone.
PUBLIC_HEADERS = re.compile(r"host|accept(-encoding)?|content-\w+|user-agent|anthropic-version")
# Servers agree on no code for these, so their wording is matched as well.
OVERFLOW = re.compile(
    r"context[ _](length|size|window|limit)|(prompt|input) is too long|maximum model length", re.I
)
FILTERED = re.compile(r"content[ _](filter|policy)", re.I)
ANSWER_IN_JSON = (
    "Your final answer must be data that fits this JSON Schema: {}\n"
    "Write the data as JSON alone, not the schema, and with no code fence."
)
REMEDIES = {401: "check the key", 403: "check the key", 404: "check the model's name and base_url"}


class Reader(Protocol):
    """Turns the chunks of one reply into stream events."""

    def feed(self, chunk: Any) -> Iterator[StreamEvent]: ...

    def end(self) -> Iterator[StreamEvent]: ...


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
            async with contextlib.aclosing(self._events(_completed(request))) as events:
                async for event in events:
                    if isinstance(event, ContentBlockStart) and event.name in names:
                        event = replace(event, name=names[event.name])
                    yield event
            return
        except (self._sdk.APIError, OSError, ValueError) as error:
            fault = self._fault(error)
        # Raised out here, so that it does not lead to the SDK's error, which holds the key.
        if fault:
            raise fault
        yield MessageStop("content_filtered")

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
            while True:
                # The socket's own timeout would be kept alive by pings.
                async with asyncio.timeout(self.timeout):
                    chunk = await anext(chunks, None)
                if chunk is None:
                    break
                for event in reader.feed(chunk):
                    yield event
        for event in reader.end():
            yield event

    def _client(self) -> Any:
        """Connections belong to an event loop, and close when its tasks are cancelled."""
        import httpx2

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
                event_hooks={"request": [] if self._at_vendor else [self._keep_secrets]},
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

    def _fault(self, error: Exception) -> LooplError | None:
        """What an error means to the loop. `None` stands for a request that was filtered."""
        host = urlsplit(self.base_url).netloc
        if isinstance(error, ValueError):
            why = self._redacted(describe(error))
            return ModelUnavailableError(f"{host} sent a bad reply ({why}); check base_url")
        if isinstance(error, TimeoutError):
            return ModelThrottledError(f"{host} was silent for {self.timeout:g} s")
        if isinstance(error, OSError | self._sdk.APIConnectionError):
            why = self._redacted(describe(error.__cause__ or error))
            return ModelThrottledError(f"the connection to {host} failed ({why})")
        status, code, message = _details(error)
        said = f"{host} answered {status}: {self._redacted(message)}"
        if status == 413 or (status in (400, 422, 500) and OVERFLOW.search(f"{code} {message}")):
            return ContextWindowOverflowError(said)
        if status == 400 and FILTERED.search(f"{code} {message}"):
            return None
        passing = status in (408, 409, 429) or (status >= 500 and status != 501)
        if passing and "insufficient_quota" not in code:
            headers = getattr(getattr(error, "response", None), "headers", {})
            return ModelThrottledError(said, _retry_after(headers))
        remedy = REMEDIES.get(status)
        if status in (401, 403) and not self._key:
            remedy = "no key was sent, so pass one as api_key (LOOPL_API_KEY for loopl)"
        return ModelUnavailableError(f"{said}; {remedy}" if remedy else said)

    def _redacted(self, text: str) -> str:
        text = text.replace(self._key, "[key]") if self._key else text
        # Some servers quote both ends of a key, with stars between.
        return re.sub(r"\S*\*{4}\S*", "[key]", " ".join(clip(text, 500).split()))


def _origin(url: str) -> tuple[str, str, int | None]:
    with contextlib.suppress(ValueError):
        parts = urlsplit(url)
        bare = "@" not in parts.netloc and not parts.query
        if parts.scheme in ("http", "https") and parts.hostname and bare:
            return parts.scheme, parts.hostname, parts.port or 443
    raise ValueError("base_url must look like http://HOST:PORT/PATH, with no password or query")


def _details(error: Any) -> tuple[int, str, str]:
    """An API error's status, codes and message. One within a stream has no status of its own."""
    body = error.body.get("error", error.body) if isinstance(error.body, dict) else error.body
    fields = body if isinstance(body, dict) else {"message": body}
    status, code = getattr(error, "status_code", 200), f"{fields.get('code')} {fields.get('type')}"
    if status == 200:
        status = 400 if "invalid_request" in code else 500
        status = fields["code"] if fields.get("code") in range(400, 600) else status
    return status, code, str(fields.get("message") or body or "no reason given")


def _retry_after(headers: Mapping[str, str]) -> float | None:
    for name, unit in (("retry-after-ms", 0.001), ("retry-after", 1)):
        with contextlib.suppress(KeyError, ValueError):
            if 0 <= (seconds := float(headers[name]) * unit) < math.inf:
                return seconds
    with contextlib.suppress(KeyError, ValueError, OverflowError):
        moment = email.utils.parsedate_to_datetime(headers["retry-after"])
        return max(moment.timestamp() - time.time(), 0)
    return None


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
    if re.fullmatch(r"[A-Za-z0-9_-]{1,64}", name):
        return name
    return f"{re.sub(r'[^A-Za-z0-9_-]', '_', name)[:55]}_{zlib.crc32(name.encode()):08x}"
