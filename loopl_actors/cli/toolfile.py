"""The tools and hooks of a user's Python file."""

import sys
import traceback
from collections.abc import Sequence
from pathlib import Path
from types import ModuleType
from typing import Any

from loopl_actors.cli.terminal import UsageError
from loopl_actors.hooks import events_of
from loopl_actors.protocol.errors import describe
from loopl_actors.protocol.tool import Tool
from loopl_actors.tools.decorator import by_name


def load(paths: Sequence[Path]) -> tuple[list[Tool], list[Any]]:
    """A file gives its `TOOLS` and `HOOKS` lists or, without them, what it holds at top level."""
    tools: list[Any] = []
    hooks: list[Any] = []
    for index, path in enumerate(dict.fromkeys(path.expanduser().resolve() for path in paths)):
        names = vars(_run(path, f"loopl_tools_{index}"))
        own_tools = names.get("TOOLS", [v for v in names.values() if isinstance(v, Tool)])
        own_hooks = names.get("HOOKS", [v for v in names.values() if events_of(v)])
        if not isinstance(own_tools, list | tuple) or not isinstance(own_hooks, list | tuple):
            raise UsageError(f"in {path}, TOOLS and HOOKS must be lists")
        if not (own_tools or own_hooks or "TOOLS" in names):
            raise UsageError(f"{path} has no tools; mark functions with @tool, or list TOOLS")
        tools += own_tools
        hooks += [hook for hook in own_hooks if hook not in hooks]
    return list(by_name(tools).values()), hooks


def _run(path: Path, name: str) -> ModuleType:
    try:
        source = path.read_bytes()
    except OSError as error:
        raise UsageError(f"cannot read the tools file {path}: {error.strerror}") from None
    module = sys.modules[name] = ModuleType(name)
    module.__file__ = str(path)
    # At the end of the path, so that the files beside it cannot shadow our own imports.
    if str(path.parent) not in sys.path:
        sys.path.append(str(path.parent))
    try:
        exec(compile(source, path, "exec"), vars(module))
    except (Exception, SystemExit) as error:
        frames = traceback.extract_tb(error.__traceback__)
        where = [f", line {frame.lineno}" for frame in frames if frame.filename == str(path)]
        raise UsageError(f"cannot load {path}{''.join(where[-1:])}: {describe(error)}") from None
    return module
