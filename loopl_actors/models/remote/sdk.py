"""Requests through OpenAI's or Anthropic's SDK, which are built alike."""

import contextlib
from collections.abc import AsyncGenerator, Iterator
from typing import Any

from loopl_actors.models.remote.base import RemoteModel
from loopl_actors.models.remote.http_errors import StatusError


class SDKModel(RemoteModel):
    event_ends = (b"\n\n", b"\r\n\r\n", b"\r\r")

    def _client_options(self) -> dict[str, Any]:
        import httpx2

        http = httpx2.AsyncClient(**self._http_options(httpx2))
        return {
            "base_url": self.base_url,
            "api_key": self._key or "none",
            "max_retries": 0,
            "timeout": http.timeout,
            "http_client": http,
        }

    async def _chunks(self, body: dict[str, Any]) -> AsyncGenerator[Any, None]:
        with self._plain_errors():
            chunks = await self._client().post(
                self.path,
                body=body,
                cast_to=object,
                stream=True,
                stream_cls=self._sdk.AsyncStream[object],
            )
            async with chunks:
                kind = chunks.response.headers.get("content-type", "event-stream")
                if "event-stream" not in kind:
                    raise ValueError("it is not a stream of events")
                async for chunk in chunks:
                    yield chunk

    async def _get(self, path: str) -> Any:
        with self._plain_errors():
            return await self._client().get(path, cast_to=object)

    @contextlib.contextmanager
    def _plain_errors(self) -> Iterator[None]:
        try:
            yield
        except self._sdk.APIConnectionError as error:
            raise ConnectionError(error) from error.__cause__
        except self._sdk.APIError as error:
            headers = getattr(getattr(error, "response", None), "headers", {})
            raise StatusError(getattr(error, "status_code", 200), error.body, headers) from None
