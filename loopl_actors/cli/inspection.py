"""`loopl inspect`."""

from contextlib import ExitStack

from loopl_actors.cli.launch import open_tools
from loopl_actors.cli.models import choose_local_model, inspect_model
from loopl_actors.cli.options import Options
from loopl_actors.cli.terminal import UsageError, as_usage_errors, claim_stdout, one_line, write
from loopl_actors.protocol.content import Message, TextBlock, clean
from loopl_actors.protocol.model import ModelRequest
from loopl_actors.protocol.wire import Inspection, Memory


def show_model(options: Options, prompt: str) -> None:
    if not prompt.strip():
        raise UsageError("the prompt is blank; write one, or leave out --prompt")
    model = choose_local_model(options)
    with claim_stdout() as out:
        with ExitStack() as stack, as_usage_errors():
            specs = tuple(tool.spec for tool in open_tools(options, stack)[0])
        asked = (Message("user", [TextBlock(prompt)]),)
        found = inspect_model(model, ModelRequest("", asked, clean(options.system), specs))
        facts = "".join(f"{name:<10} {one_line(value)}\n" for name, value in _facts(found).items())
        write(out, f"{facts}\n{found.prompt}\n")


def _facts(found: Inspection) -> dict[str, str]:
    fits = found.prompt_tokens < found.context_length
    return {
        "File": found.path,
        "Projector": found.projector or "none, so it reads only text",
        "Dialect": ", because ".join(filter(None, (found.dialect, found.fallback_reason))),
        "Reasoning": _reasoning(found.reasoning),
        "Device": found.device,
        "Memory": _memory(found.memory),
        "Context": f"{found.context_length:,} tokens",
        "Prompt": f"{found.prompt_tokens:,} tokens{'' if fits else ', too many for the context'}",
    }


def _reasoning(reasoning: bool | int | None) -> str:
    if reasoning is None:
        return "not supported"
    if reasoning is True:
        return "on"
    return f"up to {reasoning:,} tokens" if reasoning else "off"


def _memory(memory: Memory) -> str:
    parts = {"weights": memory.weights, "cache": memory.cache, "buffers": memory.buffers}
    each = ", ".join(f"{name} {_size(size)}" for name, size in parts.items())
    return f"{_size(sum(parts.values()))} ({each})"


def _size(size: int) -> str:
    return f"{size / 1e9:.2f} GB" if size >= 1e9 else f"{size / 1e6:.0f} MB"
