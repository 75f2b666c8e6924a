"""The model that the options name."""

import importlib
import os
import sys
from typing import Any

from loopl_actors.cli.options import Options
from loopl_actors.cli.screen import Screen
from loopl_actors.cli.terminal import UsageError, write
from loopl_actors.models.local import LocalModel
from loopl_actors.protocol.model import Model

REMOTE = {"openai": "OpenAIModel", "anthropic": "AnthropicModel"}


def choose_model(options: Options) -> Model:
    """Starts nothing. A setting that does not apply to the model is refused, not ignored."""
    vendor, colon, name = (options.model or "").partition(":")
    vendor = vendor.lower()
    settings = _given(options, "context_length", "max_tokens", "temperature")
    local = _given(options, "threads", "gpu_layers")
    try:
        if not (colon and vendor in REMOTE):
            if options.base_url:
                raise UsageError("--base-url needs --model openai:NAME or --model anthropic:NAME")
            return LocalModel(options.model or None, **settings, **local)
        if local:
            raise UsageError("--threads and --gpu-layers are for local models; leave them out")
        kind = getattr(importlib.import_module(f"loopl_actors.models.{vendor}"), REMOTE[vendor])
        url = options.base_url or os.environ.get(f"{vendor.upper()}_BASE_URL")
        # With no server named, it would go to the vendor, whose key it is not.
        key = os.environ.get("LOOPL_API_KEY") if url else None
        model: Model = kind(name, base_url=url, api_key=key or None, **settings)
    except ValueError as error:
        raise UsageError(str(error)) from None
    return model


def _given(options: Options, *names: str) -> dict[str, Any]:
    return {name: value for name in names if (value := getattr(options, name)) is not None}


def pull_by_name(name: str | None) -> None:
    model = choose_model(Options(model=name))
    if not isinstance(model, LocalModel):
        raise UsageError(f"{name} runs on a server, so there is nothing to fetch; use it as it is")
    with Screen(sys.stderr) as screen:
        path = model.pull(screen.loading)
    write(sys.stdout, f"{path}\n")
