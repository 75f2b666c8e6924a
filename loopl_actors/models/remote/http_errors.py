"""What the failure of a request to a model's API means to the loop."""

import contextlib
import email.utils
import math
import re
import time
from collections.abc import Mapping
from types import ModuleType
from typing import Any
from urllib.parse import urlsplit

from loopl_actors.protocol.content import clip
from loopl_actors.protocol.errors import (
    ContextWindowOverflowError,
    LooplError,
    ModelThrottledError,
    ModelUnavailableError,
    RequestRejectedError,
    describe,
)

# Servers agree on no code for these, so their wording is matched as well.
OVERFLOW = re.compile(
    r"context[ _](length|size|window|limit)|(prompt|input) is too long|model token limit"
    r"|maximum (model|prompt) length|input token count.*exceeds|reduce the length of the messages",
    re.I,
)
# llama-server tells every request this when the cache that they share is full.
SHARED_CACHE_FULL = re.compile(r"context size has been exceeded", re.I)
# OpenAI's 429 for one request that is above the allowance of a whole minute. Waiting cannot help.
OVER_ALLOWANCE = re.compile(r"request too large", re.I)
FILTERED = re.compile(r"content[ _](filter|policy)", re.I)
REMEDIES = {401: "check the key", 403: "check the key", 404: "check the model's name and base_url"}


def classify(
    error: Exception, sdk: ModuleType, url: str, key: str, timeout: float
) -> LooplError | None:
    """The loop's error, with `key` taken out. `None` stands for a request that was filtered."""
    host = urlsplit(url).netloc
    if isinstance(error, ValueError):
        why = _redacted(describe(error), key)
        return ModelUnavailableError(f"{host} sent a bad reply ({why}); check base_url")
    if isinstance(error, TimeoutError):
        return ModelThrottledError(f"{host} was silent for {timeout:g} s")
    if isinstance(error, OSError | sdk.APIConnectionError):
        why = _redacted(describe(error.__cause__ or error), key)
        return ModelThrottledError(f"the connection to {host} failed ({why})")
    status, code, message = _details(error)
    said = f"{host} answered {status}: {_redacted(message, key)}"
    if _overflowed(status, f"{code} {message:.2000}"):
        return ContextWindowOverflowError(said)
    if status == 400 and FILTERED.search(f"{code} {message}"):
        return None
    passing = status in (408, 409, 429) or (status >= 500 and status != 501)
    if passing and "insufficient_quota" not in code:
        headers = getattr(getattr(error, "response", None), "headers", {})
        return ModelThrottledError(said, _retry_after(headers))
    if status in (400, 422):
        return RequestRejectedError(said)
    remedy = REMEDIES.get(status)
    if status in (401, 403) and not key:
        remedy = "no key was sent, so pass one as api_key (LOOPL_API_KEY for loopl)"
    return ModelUnavailableError(f"{said}; {remedy}" if remedy else said)


def _overflowed(status: int, words: str) -> bool:
    if status == 429:
        return bool(OVER_ALLOWANCE.search(words))
    if status == 500 and SHARED_CACHE_FULL.search(words):
        return False
    return status == 413 or (status in (400, 422, 500) and bool(OVERFLOW.search(words)))


def _redacted(text: str, key: str) -> str:
    text = text.replace(key, "[key]") if key else text
    # Some servers quote both ends of a key, with stars between.
    return re.sub(r"\S*\*{4}\S*", "[key]", " ".join(clip(text, 500).split()))


def _details(error: Any) -> tuple[int, str, str]:
    """An API error's status, codes and message. One within a stream has no status of its own."""
    # Gemini puts its error in a list.
    body = error.body[0] if isinstance(error.body, list) and error.body else error.body
    body = body.get("error", body) if isinstance(body, dict) else body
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
