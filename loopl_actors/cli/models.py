"""The model that the options name."""

import os
import re
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

from loopl_actors.cli.options import Options
from loopl_actors.cli.screen import Screen
from loopl_actors.cli.terminal import UsageError, as_usage_errors, write
from loopl_actors.models.local.model import LocalModel
from loopl_actors.models.remote.anthropic import AnthropicModel
from loopl_actors.models.remote.ollama import OllamaModel
from loopl_actors.models.remote.openai import OpenAIModel
from loopl_actors.protocol.content import Message, TextBlock
from loopl_actors.protocol.model import Model, ModelRequest
from loopl_actors.protocol.wire import Inspection

# By prefix: the model's class, and the variable that can name its server.
REMOTE: dict[str, tuple[Callable[..., Model], str]] = {
    "openai": (OpenAIModel, "OPENAI_BASE_URL"),
    "openai-chat": (partial(OpenAIModel, api="chat"), "OPENAI_BASE_URL"),
    "openai-responses": (partial(OpenAIModel, api="responses"), "OPENAI_BASE_URL"),
    "anthropic": (AnthropicModel, "ANTHROPIC_BASE_URL"),
    "ollama": (OllamaModel, "OLLAMA_HOST"),
}
_SETTINGS = ("context_length", "max_tokens", "temperature")
_LOCAL_SETTINGS = ("threads", "gpu_layers", "reasoning", "seed")


def choose_model(options: Options) -> Model:
    """Loads no weights. A setting that does not apply to the model is refused, not ignored."""
    if not (vendor := _vendor(options)):
        model = choose_local_model(options)
        if model.settings.reasoning:
            inspect_model(model, ModelRequest("", (Message("user", [TextBlock("Hello.")]),)))
        return model
    if local := _given(options, *_LOCAL_SETTINGS):
        flag = "--" + next(iter(local)).replace("_", "-")
        raise UsageError(f"{flag} is for local models, not {options.model}; leave it out")
    kind, variable = REMOTE[vendor]
    name = (options.model or "").partition(":")[2]
    url = options.base_url or os.environ.get(variable)
    # LOOPL_API_KEY is for the user's own server, and must never be sent to the vendor.
    key = os.environ.get("LOOPL_API_KEY") if url else None
    with as_usage_errors():
        return kind(name, base_url=url, api_key=key or None, **_given(options, *_SETTINGS))


def choose_local_model(options: Options) -> LocalModel:
    if _vendor(options):
        raise UsageError(f"{options.model} runs on a server, and this command is for local models")
    if options.base_url:
        raise UsageError("--base-url needs --model openai:NAME, anthropic:NAME or ollama:NAME")
    settings = _given(options, *_SETTINGS, *_LOCAL_SETTINGS)
    if options.reasoning is not None:
        settings["reasoning"] = _reasoning(options.reasoning)
    with as_usage_errors():
        return LocalModel(options.model or None, **settings)


def _vendor(options: Options) -> str | None:
    vendor, colon, _ = (options.model or "").lower().partition(":")
    return vendor if colon and vendor in REMOTE else None


def _reasoning(text: str) -> bool | int:
    word = text.strip().lower()
    if word in ("on", "off"):
        return word == "on"
    if not re.fullmatch("[0-9]{1,9}", word):
        raise UsageError(f"--reasoning takes on, off or a number of tokens, not {text!r}")
    return int(word)


def inspect_model(model: LocalModel, request: ModelRequest) -> Inspection:
    """With progress on stderr. Refuses `--reasoning` for a model that would ignore it."""
    with Screen(sys.stderr) as screen:
        found = model.inspect(request, screen.loading)
    if model.settings.reasoning and found.reasoning is None:
        raise UsageError(
            f"{Path(found.path).stem} has no format for reasoning; "
            "leave out --reasoning, or choose a model that reasons"
        )
    return found


def _given(options: Options, *names: str) -> dict[str, Any]:
    return {name: value for name in names if (value := getattr(options, name)) is not None}


def pull_by_name(name: str | None) -> None:
    model = choose_local_model(Options(model=name))
    with Screen(sys.stderr) as screen:
        path = model.pull(screen.loading)
    write(sys.stdout, f"{path}\n")
