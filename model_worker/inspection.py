"""Describes how a model would run, for `LocalModel.inspect`, without reading its weights."""

import re
from pathlib import Path

import msgspec

from loopl_actors.protocol import wire
from loopl_actors.protocol.model import ModelRequest
from loopl_actors.protocol.vision import text_only
from model_worker import llama
from model_worker.engine.devices import describe_device
from model_worker.engine.loading import Layout, prepare_chat, suits_plain, usable_context
from model_worker.prompt.chat_format import ChatFormat
from model_worker.weights import projectors

# llama.cpp gives these sizes to C++ callers and to its log, but not through its C interface.
_CACHE = re.compile(r": size = ([\d.]+) MiB \( ?\d+ cells")
_BUFFER = re.compile(r"(\S+ (?:compute|output)) buffer size = ([\d.]+) MiB")


def inspect(path: Path, command: wire.Inspect) -> wire.Inspection:
    """Raises `ModelUnavailableError` wherever loading would, short of running out of memory."""
    settings = command.settings
    vocabulary = llama.Vocabulary.from_file(path)
    plain = suits_plain(path, vocabulary.metadata, settings)
    weights = llama.Weights(path, settings.gpu_layers, simulated=True, plain=plain)
    chat = prepare_chat(vocabulary, settings)
    tokens = chat.prompt(text_only(msgspec.json.decode(command.request, type=ModelRequest)))
    projector = projectors.find(path, settings.projector)
    return wire.Inspection(
        id=command.id,
        path=str(path),
        projector=str(projector) if projector else None,
        dialect=chat.dialect.name,
        fallback_reason=chat.fallback_reason,
        reasoning=chat.profile.reasoning if _can_reason(chat, vocabulary, settings) else None,
        device=describe_device(settings.gpu_layers),
        memory=measure(weights, Layout.choose(weights, settings)),
        context_length=usable_context(weights, settings),
        prompt=vocabulary.detokenize(tokens),
        prompt_tokens=len(tokens),
    )


def measure(weights: llama.Weights, layout: Layout) -> wire.Memory:
    with llama.logged() as lines:
        layout.context(weights, threads=1, full=True)
    log = "\n".join(lines)
    cache, buffers = (
        round(sum(map(float, mebibytes)) * 2**20)
        for mebibytes in (_CACHE.findall(log), dict(_BUFFER.findall(log)).values())
    )
    return wire.Memory(weights.size, cache, buffers)


def _can_reason(chat: ChatFormat, vocabulary: llama.Vocabulary, settings: wire.Settings) -> bool:
    metadata = vocabulary.metadata
    templates = (metadata[key] for key in metadata if key.startswith("tokenizer.chat_template"))
    known = " ".join((settings.template or "", *templates, *vocabulary.markers))
    return any(mark in known for mark in chat.dialect.think)
