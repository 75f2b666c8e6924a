"""The context and output limits that servers state in their lists of models."""

from typing import Any, NamedTuple

# Anthropic; vLLM and SGLang; Groq; Mistral; OpenRouter and Together.
CONTEXT_FIELDS = (
    "max_input_tokens",
    "max_model_len",
    "context_window",
    "max_context_length",
    "context_length",
)


class ServerLimits(NamedTuple):
    """Sizes are in tokens. `None` stands for what the server does not say."""

    context_length: int | None = None
    max_tokens: int | None = None
    vision: bool | None = None


def listed_limits(listing: Any, name: str) -> ServerLimits:
    """The limits of one model in the answer to `GET /v1/models`."""
    entries = listing if isinstance(listing, list) else listing["data"]
    for entry in entries:
        # llama-server answers with its one model, whatever name a request has.
        alone = len(entries) == 1 and entry.get("owned_by") == "llamacpp"
        if alone or name == entry["id"] or name in (entry.get("aliases") or ()):
            return limits_of(entry)
    return ServerLimits()


def limits_of(entry: dict[str, Any]) -> ServerLimits:
    if entry.get("owned_by") == "llamacpp":
        # Its `context_length` is what the model was trained on, and not what the server keeps.
        return ServerLimits(first_count((entry.get("meta") or {}).get("n_ctx")))
    context_length = first_count(*map(entry.get, CONTEXT_FIELDS))
    return ServerLimits(context_length, first_count(entry.get("max_tokens")))


def first_count(*values: Any) -> int | None:
    return next((value for value in values if type(value) is int and value > 0), None)
