"""A daemon that answers each file dropped into FOLDER/inbox.

A request moves to active/ under a name of its own, and its answer appears in done/ under that
name. Delete it from active/ to stop it. The name is also the run's id, and the store never runs
an id twice, so all that a restart has to do is send everything in active/ again.
"""

import argparse
import contextlib
import os
import signal
import sys
import uuid
from pathlib import Path
from urllib.parse import quote

import pykka

from loopl_actors import (
    AgentConfig,
    LocalModel,
    Prompt,
    Shutdown,
    Stop,
    Supervisor,
    calculator,
    current_time,
    events,
)

POLL_SECONDS = 0.25


def files(folder: Path) -> list[Path]:
    return sorted(path for path in folder.glob("[!.]*") if path.is_file())


class Watcher(pykka.ThreadingActor):
    """On each message, looks at the folders and turns what changed into Prompt and Stop."""

    def __init__(
        self, root: Path, supervisor: pykka.ActorRef[Supervisor], writer: "pykka.ActorRef[Writer]"
    ) -> None:
        super().__init__()
        self.root, self.supervisor, self.writer = root, supervisor, writer
        self.sizes: dict[Path, int] = {}
        self.sent: set[str] = set()

    def on_receive(self, message: object) -> None:
        with contextlib.suppress(FileNotFoundError):  # Deleted just now: the next look will do.
            self.claim()
        self.dispatch()

    def claim(self) -> None:
        before = self.sizes
        self.sizes = {path: path.stat().st_size for path in files(self.root / "inbox")}
        for path, size in self.sizes.items():
            if size and size == before.get(path):  # Otherwise it is still being written.
                name = f"{uuid.uuid4().hex[:12]}-{quote(os.fsencode(path.name))[-200:]}"
                path.rename(self.root / "active" / name)

    def dispatch(self) -> None:
        active = {path.name for path in files(self.root / "active")}
        for name in self.sent - active:
            self.supervisor.tell(Stop(name))
        for name in active - self.sent:
            try:
                text = (self.root / "active" / name).read_text("utf-8-sig", errors="replace")
            except OSError as error:
                print(error, file=sys.stderr)
                continue
            self.supervisor.tell(Prompt(text, conversation=name, run_id=name, reply_to=self.writer))
        self.sent = active


class Writer(pykka.ThreadingActor):
    """Gets the events of every run, and files each ending."""

    def __init__(self, root: Path) -> None:
        super().__init__()
        self.root = root

    def on_receive(self, message: object) -> None:
        if not isinstance(message, events.Terminal):
            return
        name, result = message.run_id, message.result
        if result.final:
            # The request goes last: until then, a restart fetches the result from the store.
            draft = self.root / "done" / ".draft"
            with draft.open("w", encoding="utf-8") as file:
                print(result, file=file, flush=True)
                os.fsync(file.fileno())
            draft.replace(self.root / "done" / name)
            (self.root / "active" / name).unlink(missing_ok=True)
        print(name, result.reason or result.outcome, flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--model", help="a .gguf file or org/repo")
    parser.add_argument("--drain", type=float, default=10, help="seconds to finish in, on a signal")
    args = parser.parse_args()
    for name in ("inbox", "active", "done"):
        (args.folder / name).mkdir(parents=True, exist_ok=True)

    model = LocalModel(args.model)
    model.load()  # A model that does not load should fail the start, not every request.

    signals: list[int] = []
    for number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(number, lambda number, frame: signals.append(number))

    supervisor = Supervisor.start(
        model,
        tools=[calculator, current_time],
        store=args.folder / "agent.db",
        config=AgentConfig.guarded(),
    )
    writer = Writer.start(args.folder)
    watcher = Watcher.start(args.folder, supervisor, writer)
    try:
        while not signals:
            watcher.ask("look")
            if writer.actor_stopped.wait(POLL_SECONDS) or not supervisor.is_alive():
                sys.exit("An actor has died. Nothing is lost: start the daemon again.")
        supervisor.ask(Shutdown(drain=args.drain))
    finally:
        pykka.ActorRegistry.stop_all()  # An actor first finishes what is in its inbox.


if __name__ == "__main__":
    main()
