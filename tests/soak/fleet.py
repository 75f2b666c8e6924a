"""Replicas in processes of their own, each reached by a pipe as it would be by a load balancer.

Their tools write to a ledger outside the store.
"""

import contextlib
import itertools
import multiprocessing
import multiprocessing.connection
import os
import random
import signal
import threading
import time
from collections import Counter, defaultdict

from msgspec.structs import replace

from loopl_actors import (
    Agent,
    LooplError,
    Prompt,
    Shutdown,
    ToolContext,
    ToolUse,
    events,
    sub_agent,
    tool,
)
from loopl_actors.testing import ScriptedModel
from tests.soak.kit import PATIENCE_S
from tests.support.postgres import execute


def script(request):
    """A prompt starts with the name of the tool to call."""
    last = request.messages[-1]
    if not last.tool_results:
        name = last.text.split()[0]
        return ToolUse(name, {"task": "act"} if name == "helper" else {})
    return ToolUse("mark") if request.messages[-2].tool_uses[0].name == "hold" else "Done."


def tools(ledger):
    def note(kind, ctx):
        conversation, key = ctx.context or (ctx.conversation, ctx.run_id)
        with ledger.open("a") as file:
            file.write(f"{kind} {conversation} {key} {time.time()}\n")

    def act(ctx: ToolContext) -> None:
        """Do something that cannot be undone, with time to die before and after."""
        time.sleep(random.uniform(0, 0.05))
        note("act", ctx)
        time.sleep(random.uniform(0, 0.1))

    @tool(needs_approval=True)
    def ask(ctx: ToolContext) -> None:
        """Act, once someone allows it."""
        act(ctx)

    def hold(ctx: ToolContext) -> None:
        """Run until cancelled."""
        note("hold", ctx)
        ctx.cancelled.wait()

    def mark(ctx: ToolContext) -> None:
        """Show that the run has gone on."""
        note("mark", ctx)

    def nothing() -> None:
        """Cost no time."""

    return [act, ask, hold, mark, nothing, sub_agent("helper", "Acts.", tools=[act])]


class Reporter:
    """Passes on what a sender outside needs to know of one prompt."""

    def __init__(self, pipe, ticket):
        self._pipe, self._ticket = pipe, ticket

    def tell(self, event):
        if isinstance(event, events.Accepted | events.ToolStarted | events.Terminal):
            self._pipe.send((self._ticket, type(event).__name__, getattr(event, "result", None)))


def approve(agent):
    with contextlib.suppress(LooplError):
        while True:
            for asked in agent.approvals():
                agent.decide(asked.approval_id, True)
            time.sleep(0.5)


def run_flat_out(agent, seconds, senders=16):
    """Returns the number of runs, each with one call, and this process's processor time."""
    runs, began, used = itertools.count(), time.monotonic(), time.process_time()

    def send():
        while True:
            agent("nothing", conversation=f"{os.getpid()}-{began}-{next(runs)}")
            if time.monotonic() >= began + seconds:
                return

    for thread in (threads := [threading.Thread(target=send) for _ in range(senders)]):
        thread.start()
    for thread in threads:
        thread.join()
    return next(runs), time.process_time() - used


def live(url, ledger, pipe):
    with Agent(ScriptedModel(script), tools=tools(ledger), store=url) as agent:
        agent.resume(wait=False)
        threading.Thread(target=approve, args=(agent,), daemon=True).start()
        pipe.send((None, "ready", None))
        while True:
            match pipe.recv():
                case ticket, "flat out", seconds:
                    pipe.send((ticket, "Finished", run_flat_out(agent, seconds)))
                case ticket, Prompt() as prompt:
                    reporter = Reporter(pipe, ticket)
                    agent.supervisor.tell(replace(prompt, reply_to=reporter))
                case _, Shutdown(drain):
                    return agent.shutdown(drain)
                case _, command:
                    agent.supervisor.tell(command)


class Replica:
    def __init__(self, name, url, ledger):
        processes = multiprocessing.get_context("forkserver")
        processes.set_forkserver_preload([__name__, "psycopg"])
        self.pipe, theirs = processes.Pipe()
        arguments = f"{url}?application_name={name}", ledger, theirs
        self.name, self.process = name, processes.Process(target=live, args=arguments, daemon=True)
        self.process.start()
        theirs.close()
        self.ready = self.gone = self.leaving = False
        self.thaw_at = None


class Ticket:
    """One sending of a command to one replica, and what has come back."""

    def __init__(self, replica):
        self.replica, self.sent, self.heard = replica, time.monotonic(), Counter()
        self.result = self.ended = None


class Fleet(contextlib.AbstractContextManager):
    """Nothing is heard, and no replica thaws, unless someone calls `pump`."""

    def __init__(self, url, folder):
        self.url, self.ledger = url, folder / "ledger"
        self.ledger.touch()
        self.replicas, self.tickets, self._names = [], [], itertools.count()
        self.on_pump = lambda: None

    def start(self):
        self.replicas.append(Replica(f"replica-{next(self._names)}", self.url, self.ledger))
        return self.replicas[-1]

    def resize(self, count):
        while len(self.replicas) < count:
            self.start()
        while len(self.replicas) > count:
            self.shut_down(self.replicas[0])
        self.until(lambda: all(each.ready for each in self.replicas))

    def serving(self):
        return [each for each in self.replicas if each.ready and not each.leaving]

    def send(self, replica, *message):
        self.tickets.append(ticket := Ticket(replica))
        with contextlib.suppress(OSError):
            replica.pipe.send((len(self.tickets) - 1, *message))
        return ticket

    def pump(self, timeout=0.02):
        by_pipe = {each.pipe: each for each in self.replicas}
        for pipe in multiprocessing.connection.wait(by_pipe, timeout):
            try:
                while pipe.poll():
                    self._take(by_pipe[pipe], *pipe.recv())
            except (EOFError, OSError):
                assert by_pipe[pipe].leaving, "a replica ended by itself"
                self._bury(by_pipe[pipe])
        for replica in self.replicas:
            if replica.thaw_at and time.monotonic() > replica.thaw_at:
                replica.thaw_at = None
                os.kill(replica.process.pid, signal.SIGCONT)
        self.on_pump()

    def _take(self, replica, number, kind, result):
        replica.ready = True
        if number is not None:
            ticket = self.tickets[number]
            assert not ticket.ended, f"{kind} came after a terminal event"
            ticket.heard[kind] += 1
            assert ticket.heard["Accepted"] <= 1, "a prompt was accepted twice"
            if result:
                ticket.result, ticket.ended = result, time.monotonic()

    def _bury(self, replica):
        replica.process.join()
        replica.pipe.close()
        replica.gone = True
        self.replicas.remove(replica)

    def until(self, condition):
        deadline = time.monotonic() + PATIENCE_S
        while not (value := condition()):
            assert time.monotonic() < deadline, "it never happened"
            self.pump()
        return value

    def go_on(self, seconds):
        end = time.monotonic() + seconds
        self.until(lambda: time.monotonic() > end)

    def entries(self, kind):
        """For each conversation, the keys and times that the ledger has, in its order."""
        found = defaultdict(list)
        for line in self.ledger.read_text().splitlines():
            if line.startswith(kind):
                _, conversation, key, when = line.split()
                found[conversation].append((key, float(when)))
        return found

    # What can happen to a replica

    def kill(self, replica):
        replica.leaving = True
        replica.process.kill()
        self.until(lambda: replica.gone)

    def shut_down(self, replica, drain=0):
        replica.leaving = True
        self.send(replica, Shutdown(drain))
        self.until(lambda: replica.gone)

    def freeze(self, replica, seconds):
        os.kill(replica.process.pid, signal.SIGSTOP)
        replica.thaw_at = time.monotonic() + seconds

    def cut(self, replica):
        sql = "SELECT pg_terminate_backend(pid) FROM pg_stat_activity WHERE application_name = %s"
        execute(self.url, sql, [replica.name])

    def __exit__(self, *raised):
        for replica in list(self.replicas):
            replica.process.kill()
            self._bury(replica)
