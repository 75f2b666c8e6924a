"""A coding agent that lists and reads the files of one folder, and writes them if you agree."""

import argparse
import codecs
import sys
from pathlib import Path

from loopl_actors import Agent, AgentConfig, LocalModel, ToolUse, events, printable, tool

MAX_BYTES = 50_000


class Workspace:
    """Tools that cannot reach outside a folder."""

    def __init__(self, root: Path) -> None:
        self.root = root.resolve()

    def holds(self, path: Path) -> bool:
        # Resolving changes a path with `..` or a symlink in it. Refusing those also means that
        # the name which you approve is the file which is written.
        return path.is_relative_to(self.root) and path.resolve() == path

    def locate(self, name: str) -> Path:
        if not self.holds(path := self.root / name):
            raise PermissionError("Use a path inside the project, without '..' or symlinks.")
        return path

    @tool
    def glob(self, pattern: str) -> list[str]:
        """List the project's files.

        Args:
            pattern: Such as `**/*.py`.
        """
        self.locate(pattern)
        found = (path for path in self.root.glob(pattern) if path.is_file() and self.holds(path))
        return sorted(str(path.relative_to(self.root)) for path in found)

    @tool
    def read(self, path: str) -> str:
        """Read a text file of the project."""
        file = self.locate(path)
        if file.stat().st_size > MAX_BYTES:
            raise ValueError(f"The file is larger than {MAX_BYTES} bytes.")
        return file.read_text(encoding="utf-8-sig")

    @tool(needs_approval=True, exclusive=True)
    def write(self, path: str, content: str) -> str:
        """Create a text file in the project, or replace all of its content."""
        file = self.locate(path)
        file.parent.mkdir(parents=True, exist_ok=True)
        # `read` hides line ends and a byte-order mark, so the file keeps those that it had.
        old = file.read_bytes() if file.exists() else b""
        encoding = "utf-8-sig" if old.startswith(codecs.BOM_UTF8) else "utf-8"
        file.write_text(as_lines(content), encoding, newline="\r\n" if b"\r\n" in old else "\n")
        return f"Wrote {path}."


def as_lines(content: str) -> str:
    """A lone CR ends a line for Python but is invisible on a screen, so it becomes a line feed."""
    return content.replace("\r\n", "\n").replace("\r", "\n")


def show(text: str) -> None:
    """Print a model's words without letting them drive the terminal."""
    print(printable(text), end="", flush=True)


def approved(call: ToolUse) -> bool:
    assert isinstance(call.input, dict)  # Only checked arguments come up for approval.
    show(f"\n{as_lines(call.input['content'])}\nWrite that to {call.input['path']!r}? [y/N] ")
    return sys.stdin.readline().strip().lower() in ("y", "yes")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("task")
    parser.add_argument("--model", help="a .gguf file or org/repo")
    args = parser.parse_args()
    if not args.folder.is_dir():
        parser.error(f"{args.folder} is not a folder")

    workspace = Workspace(args.folder)
    with Agent(
        LocalModel(args.model),
        tools=[workspace.glob, workspace.read, workspace.write],
        system_prompt="You work on the files of a project. Read a file before you change it.",
        config=AgentConfig.guarded(tool_executor="sequential"),
    ) as agent:
        for event in agent.stream(args.task):
            match event:
                case events.Text():
                    show(event.delta)
                case events.ApprovalNeeded():
                    agent.decide(event.approval_id, approved(event.tool_use))
                case events.ToolFinished():
                    show(f"\n[{event.tool_use.name}: {event.result.status}]\n")
                case events.Terminal():
                    show("\n")
                    if event.result.outcome != "answered":
                        sys.exit(printable(event.result.summary))


if __name__ == "__main__":
    main()
