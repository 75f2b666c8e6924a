"""What the failure of a request to a model's API means to the loop."""

import contextlib
import email.utils
import math
import re
import time
from collections.abc import Mapping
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
    r"|maximum (model|prompt) length|input token count.*exceeds|reduce the length of the messages"
    r"|at most [1-9]\d* image|too (many images|much media)|maximum number of images",
    re.I,
)
NO_VISION = re.compile(
    r"image[ _](input|url)s? (is|are) (not|only) supported|not a multimodal model|at most 0 image"
    r"|(not|no endpoints found that) support (images?|multimodal|vision)\b(?! (format|type))"
    r"|required for image input|unknown variant `image|content.? must be a string",
    re.I,
)
# llama-server tells every request this when the cache that they share is full.
SHARED_CACHE_FULL = re.compile(r"context size has been exceeded", re.I)
# OpenAI's 429 for one request that is above the allowance of a whole minute. Waiting cannot help.
OVER_ALLOWANCE = re.compile(r"request too large", re.I)
FILTERED = re.compile(r"content[ _](filter|policy)|(bio|cyber)_policy|policy_violation", re.I)
# OpenAI says this with a 429 and Anthropic with a 400, though only paying helps.
OUT_OF_CREDIT = re.compile(r"insufficient_quota|credit balance is too low")
REMEDIES = {401: "check the key", 403: "check the key", 404: "check the model's name and base_url"}


class StatusError(Exception):
    """An error that a server sent. One within a stream comes with 200, and is given a status."""

    def __init__(self, status: int, body: Any, headers: Mapping[str, str] | None = None) -> None:
        # Gemini puts its error in a list.
        body = body[0] if isinstance(body, list) and body else body
        body = body.get("error", body) if isinstance(body, dict) else body
        fields = body if isinstance(body, dict) else {"message": body}
        self.code = f"{fields.get('code')} {fields.get('type')}"
        self.message = str(fields.get("message") or body or "no reason given")
        self.status, self.headers, self.in_stream = status, headers or {}, status == 200
        if self.in_stream:
            self.status = 400 if "invalid_" in self.code or FILTERED.search(self.code) else 500
            self.status = fields["code"] if fields.get("code") in range(400, 600) else self.status

    @property
    def words(self) -> str:
        return f"{self.code} {self.message:.2000}"

    @property
    def is_transient(self) -> bool:
        """Whether the same request may succeed later."""
        return self.status in (408, 409, 429) or (self.status >= 500 and self.status != 501)

    @property
    def refuses_images(self) -> bool:
        """Whether the model takes no image at all. llama-server says so with a 500."""
        return not self.in_stream and bool(NO_VISION.search(self.words))

    def rejects(self, words: re.Pattern[str] | None) -> bool:
        """Whether the request was turned down in these words, before any reply had begun."""
        early = self.status in (400, 404, 422) and not self.in_stream
        return bool(early and words and words.search(self.words))


def classify(
    error: Exception, url: str, key: str, timeout: float, remedies: Mapping[int, str]
) -> LooplError | None:
    """The loop's error, with `key` taken out. `None` stands for a request that was filtered."""
    host = urlsplit(url).netloc
    if isinstance(error, TimeoutError):
        return ModelThrottledError(f"{host} was silent for {timeout:g} s")
    if isinstance(error, OSError):
        why = _redacted(describe(error.__cause__ or error), key)
        return ModelThrottledError(f"the connection to {host} failed ({why})")
    if not isinstance(error, StatusError):
        why = _redacted(describe(error), key)
        return ModelUnavailableError(f"{host} sent a bad reply ({why}); check base_url")
    status, said = error.status, f"{host} answered {error.status}: {_redacted(error.message, key)}"
    if _overflowed(status, error.words):
        return ContextWindowOverflowError(said)
    if status == 400 and FILTERED.search(error.words):
        return None
    if OUT_OF_CREDIT.search(error.words):
        return ModelUnavailableError(said)
    if error.is_transient:
        return ModelThrottledError(said, _retry_after(error.headers))
    if status in (400, 422):
        return RequestRejectedError(said)
    remedy = remedies.get(status)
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


def _retry_after(headers: Mapping[str, str]) -> float | None:
    for name, unit in (("retry-after-ms", 0.001), ("retry-after", 1)):
        with contextlib.suppress(KeyError, ValueError):
            if 0 <= (seconds := float(headers[name]) * unit) < math.inf:
                return seconds
    with contextlib.suppress(KeyError, ValueError, OverflowError):
        moment = email.utils.parsedate_to_datetime(headers["retry-after"])
        return max(moment.timestamp() - time.time(), 0)
    return None
