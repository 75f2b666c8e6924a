"""OpenAI's two APIs: Responses at its own address, and Chat Completions at servers like it."""

import asyncio
import contextlib
from collections.abc import Mapping
from typing import Any, Literal, TypedDict, Unpack

from loopl_actors.models.remote import openai_chat, openai_responses
from loopl_actors.models.remote.base import LIMITS_TIMEOUT_S, WRONG_SHAPE, Reader
from loopl_actors.models.remote.http_errors import StatusError
from loopl_actors.models.remote.limits import ServerLimits, first_count, listed_limits
from loopl_actors.models.remote.openai_chat_stream import ChunkReader
from loopl_actors.models.remote.openai_responses_stream import EventReader
from loopl_actors.models.remote.sdk import SDKModel
from loopl_actors.models.remote.truncation import usual_tokens
from loopl_actors.protocol.model import ModelRequest

PATHS = {"responses": "/responses", "chat": "/chat/completions"}
# Ollama's smallest default, which is assumed if it does not say what it keeps.
OLLAMA_CONTEXT_LENGTH = 4096


class _Options(TypedDict, total=False):
    """The keywords of `RemoteModel`, for type checkers."""

    base_url: str | None
    api_key: str | None
    context_length: int | None
    max_tokens: int | None
    temperature: float | None
    timeout: float
    params: Mapping[str, Any] | None
    vision: bool | None


class OpenAIModel(SDKModel):
    """A model at OpenAI or, with a `base_url` that usually ends in `/v1`, at a server like it.

    `api` is `"responses"` at OpenAI and `"chat"` elsewhere, unless it is given.
    """

    provider = "openai"
    vendor_url = "https://api.openai.com/v1"
    vendor_context_length = 128_000

    def __init__(
        self,
        name: str,
        *,
        api: Literal["responses", "chat"] | None = None,
        **options: Unpack[_Options],
    ) -> None:
        if api not in (None, *PATHS):
            raise ValueError(f'api is "responses" or "chat", not {api!r}')
        super().__init__(name, **options)
        self.api = api or ("responses" if self._at_vendor else "chat")
        self.path = PATHS[self.api]
        self._asked_ollama = False
        if self.api == "responses":
            self.ids_span_turns, self.refuses_reasoning = True, openai_responses.REFUSED_REASONING
            self._params = openai_responses.params(self._params)
        else:
            self.missing_fields = openai_chat.MISSING_FIELDS

    def _new_client(self) -> Any:
        return self._sdk.AsyncOpenAI(**self._client_options())

    def _reader(self) -> Reader:
        return EventReader() if self.api == "responses" else ChunkReader()

    def _body(self, request: ModelRequest) -> dict[str, Any]:
        if self.api == "responses":
            body = openai_responses.body(request) | {"max_output_tokens": self.max_tokens}
        else:
            body = openai_chat.body(request, self._required_fields)
            # A project's settings can make OpenAI store a request that does not forbid it.
            at_openai = {"store": False, "max_completion_tokens": self.max_tokens}
            body |= at_openai if self._at_vendor else {"max_tokens": self.max_tokens}
        return body | {"temperature": self._temperature}

    async def _fetch_limits(self) -> ServerLimits:
        if self._at_vendor:
            return ServerLimits()  # Its list of models has none.
        return listed_limits(await self._get("/models"), self.name)

    async def _check_truncation(self, request: ModelRequest, tokens: int, reader: Reader) -> None:
        """Ollama can say how much it keeps, once a first reply has loaded the model."""
        if isinstance(reader, ChunkReader) and reader.from_ollama and not self._asked_ollama:
            kept = await self._ollama_context_length()
            self._adopt(ServerLimits(kept))
            self._asked_ollama = True
            if not (kept or self._given_context_length):
                self.context_length = OLLAMA_CONTEXT_LENGTH
            if kept and usual_tokens(request) > kept:
                raise self._dropped()
        await super()._check_truncation(request, tokens, reader)

    async def _ollama_context_length(self) -> int | None:
        # A proxy may not pass this on, and older releases give no length.
        with contextlib.suppress(StatusError, OSError, ValueError, *WRONG_SHAPE):
            async with asyncio.timeout(LIMITS_TIMEOUT_S):
                loaded = await self._get(f"{self.base_url.removesuffix('/v1')}/api/ps")
            for model in loaded["models"]:
                if model["name"].lower() in (self.name.lower(), f"{self.name.lower()}:latest"):
                    return first_count(model["context_length"])
        return None
