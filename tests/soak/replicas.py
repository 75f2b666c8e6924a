"""Three replicas under load are killed, frozen and cut off, and their database is restarted.

A sender never repeats a prompt that was accepted, except during the rolling deploy. What the tools
wrote in the ledger, and what the senders heard, is then held against the store.
"""

import contextlib
import itertools
import random
import statistics
import time
from collections import Counter

from loopl_actors import Agent, Prompt, Schedule, Stop
from loopl_actors.protocol.content import history_fault
from tests.soak.fleet import Fleet
from tests.soak.kit import Figure
from tests.soak.ticks import UNCERTAIN
from tests.support.postgres import Server, execute

SENDERS, UNENDED, PAUSE_S = 8, 3, 0.5
# A sender turns to another replica if its own is silent for this long.
TIMEOUT_S = 8
KINDS = {"act": 6, "helper": 2, "ask": 1}
FAULTS = {"kill": 9, "cut": 9, "restart": 2, "freeze": 6}


class Sender:
    """Numbers the prompts of one conversation, and sends them without waiting for each.

    It changes replicas whenever that keeps their order, so that many prompts are forwarded.
    """

    def __init__(self, name, fleet, chance):
        self.name, self._fleet, self._chance = name, fleet, chance
        self.prompts, self.tickets = [], {}
        self._replica, self._next_at = None, 0
        self.sending, self.wants_results, self.retries = True, False, 0

    def go_on(self):
        now = time.monotonic()
        self.tickets = {n: each for n, each in self.tickets.items() if not self._is_done(each)}
        owed = {n: each for n, each in self.tickets.items() if self._is_owed(each)}
        if not (serving := self._fleet.serving()):
            return
        if any(self._has_failed(each) for each in owed.values()):
            self._replica = self._chance.choice(serving)
            self.retries += len(owed)
            for number in sorted(owed):
                self._send(number)
        elif self.sending and now > self._next_at and len(self.tickets) < UNENDED:
            if not owed:
                self._replica = self._chance.choice(serving)
            (kind,) = self._chance.choices(list(KINDS), KINDS.values())
            number = str(len(self.prompts))
            context = [self.name, number]
            self.prompts.append(
                Prompt(f"{kind} {number}", self.name, None, number, context=context)
            )
            self._send(int(number))
            self._next_at = now + self._chance.choice([0, 0, 3 * PAUSE_S])

    def _send(self, number):
        self.tickets[number] = self._fleet.send(self._replica, self.prompts[number])

    def _is_owed(self, ticket):
        return self.wants_results or not ticket.heard["Accepted"]

    def _has_failed(self, ticket):
        silent = time.monotonic() > ticket.sent + TIMEOUT_S and not ticket.heard["Accepted"]
        return ticket.replica.gone or ticket.ended or silent

    def _is_done(self, ticket):
        if ticket.result and ticket.result.final:
            assert ticket.result.text == "Done.", ticket.result
            return True
        unheard = ticket.replica.gone or ticket.replica.thaw_at or ticket.ended
        return unheard and not self._is_owed(ticket)


@contextlib.contextmanager
def load(fleet, prefix, wants_results=False):
    """Keep senders busy during the block, and then wait until all has been heard that can be."""
    chance, first = random.Random(prefix), len(fleet.tickets)
    senders = [Sender(f"{prefix}-{number}", fleet, chance) for number in range(SENDERS)]
    for sender in senders:
        sender.wants_results = wants_results
    fleet.on_pump = lambda: [sender.go_on() for sender in senders]
    yield senders
    for sender in senders:
        sender.sending = False
    fleet.until(lambda: not any(sender.tickets for sender in senders))
    fleet.on_pump = lambda: None
    prompts = [each for each in fleet.tickets[first:] if not each.replica.leaving]
    fleet.until(lambda: all(each.ended for each in prompts))


def storm(fleet, server, faults, freeze_s, pause_s):
    chance, counts = random.Random(20), Counter()
    while counts.total() < faults:
        fleet.go_on(chance.uniform(0.2, 1.8) * pause_s)
        awake = [each for each in fleet.replicas if not each.thaw_at]
        # It takes each kind once, and then goes by chance.
        kind = next((each for each in reversed(FAULTS) if not counts[each]), None)
        kind = kind or chance.choices(list(FAULTS), FAULTS.values())[0]
        if kind == "freeze" and len(awake) < 3:
            kind = chance.choice(["kill", "cut"])
        victim = chance.choice(awake)
        if kind == "kill":
            fleet.kill(victim)
            fleet.start()
        elif kind == "cut":
            fleet.until(lambda: victim.ready)  # noqa: B023
            fleet.cut(victim)
        elif kind == "freeze":
            fleet.until(lambda: victim.ready)  # noqa: B023
            fleet.freeze(victim, freeze_s)
        else:
            fleet.resize(3)  # A supervisor does not start without its database.
            server.restart(chance.choice(["fast", "immediate"]))
        counts[kind] += 1
    return counts


def audit(fleet, senders):
    """Returns the counts of prompts, of side effects, and of calls reported as uncertain."""
    unfinished = "SELECT count(*) FROM loopl.progress"
    fleet.until(lambda: execute(fleet.url, unfinished) == [(0,)])
    acts, uncertain = fleet.entries("act"), 0
    with Agent.connect(fleet.url) as agent:
        runs = agent.runs()
        assert {run.result.reason for run in runs} <= {None, "cancelled"}
        for sender in senders:
            history, done = agent.history(sender.name), [key for key, _ in acts[sender.name]]
            assert history_fault(history) is None
            said = [each.text for each in history if each.role == "user" and not each.tool_results]
            assert said == [each.text for each in sender.prompts], "a prompt is lost or misplaced"
            assert len(done) == len(set(done)), "a tool ran twice"
            unsure = {str(number) for number in uncertain_turns(history)} | {
                run.context[1]
                for run in runs
                if run.parent and run.parent.conversation == sender.name
                if uncertain_turns(agent.history(run.conversation))
            }
            sure = [each.run_id for each in sender.prompts if each.run_id not in unsure]
            assert [key for key in done if key not in unsure] == sure, "a tool is out of turn"
            uncertain += len(unsure)
    names = [sender.name for sender in senders]
    return sum(len(each.prompts) for each in senders), sum(len(acts[n]) for n in names), uncertain


def uncertain_turns(history):
    """Each turn is a prompt, a call, its result and the answer."""
    assert [message.text for message in history[3::4]] == ["Done."] * len(history[::4])
    results = [message.tool_results[0] for message in history[2::4]]
    assert all(each.status == "success" or UNCERTAIN in each.content for each in results)
    return [turn for turn, result in enumerate(results) if UNCERTAIN in result.content]


def survive(fleet, server, faults, freeze_s, pause_s):
    """The schedules are made on replicas that will die."""
    for number, replica in enumerate(fleet.replicas):
        fleet.send(replica, Schedule("act", f"ticks-{number}", schedule_id=str(number), every=0.5))
    with load(fleet, "storm") as senders:
        counts = storm(fleet, server, faults, freeze_s, pause_s)
        fleet.resize(3)
        fleet.until(lambda: not any(each.thaw_at for each in fleet.replicas))
    calm = time.time()
    for number in range(3):
        name = f"ticks-{number}"
        fleet.until(lambda: any(t > calm for _, t in fleet.entries("act")[name]))  # noqa: B023
    with Agent.connect(fleet.url) as agent:
        assert all(agent.unschedule(str(number)) for number in range(3))
    prompts, acts, uncertain = audit(fleet, senders)
    ticks = [key for n in range(3) for key, _ in fleet.entries("act")[f"ticks-{n}"]]
    assert len(ticks) == len(set(ticks)), "a tick ran twice"
    return [
        *(Figure(f"faults: {kind}", count) for kind, count in sorted(counts.items())),
        Figure("prompts, none lost and all in order", prompts),
        Figure("side effects, none repeated", acts),
        Figure(f'calls reported as "{UNCERTAIN}"', uncertain),
        Figure("ticks, none run twice", len(ticks)),
    ]


def deploy(fleet, rounds, pause_s):
    with load(fleet, "deploy", wants_results=True) as senders:
        for drain in itertools.islice(itertools.cycle([0, 0.1, 1]), 3 * rounds):
            fleet.go_on(pause_s)
            fleet.resize(4)
            fleet.shut_down(fleet.replicas[0], drain)
    prompts, _, _ = audit(fleet, senders)
    return [
        Figure(f"prompts in {rounds} rolling deploys, each answered once", prompts),
        Figure("of them sent again by run_id", sum(each.retries for each in senders)),
    ]


def hold(fleet, replica, name):
    """Start a run that stays in its tool."""
    ticket = fleet.send(replica, Prompt("hold", name))
    fleet.until(lambda: ticket.heard["ToolStarted"])
    return ticket


def takeover_s(fleet, fault, name):
    """Nobody sends the conversation anything, so only a takeover can make it go on."""
    fleet.resize(3)
    ticket = hold(fleet, victim := fleet.replicas[0], name)
    began = time.time()
    fault(victim)
    ((_, marked),) = fleet.until(lambda: fleet.entries("mark")[name])
    if victim.thaw_at:
        victim.thaw_at = time.monotonic()
        assert fleet.until(lambda: ticket.result).text == "Done."
    return marked - began


def stop_ms(fleet, name):
    owner, other = random.sample(fleet.replicas, 2)
    ticket = hold(fleet, owner, name)
    stop = fleet.send(other, Stop(name))
    assert fleet.until(lambda: ticket.result).reason == "cancelled"
    return 1000 * (ticket.ended - stop.sent)


def latencies(fleet, takeovers, stops):
    figures = []
    faults = {"kill -9": fleet.kill, "Shutdown": fleet.shut_down}
    for what, fault in (faults | {"SIGSTOP": lambda victim: fleet.freeze(victim, 30)}).items():
        times = [takeover_s(fleet, fault, f"probe-{what[:4]}-{n}") for n in range(takeovers)]
        figures.append(Figure(f"s from {what} until its run goes on, at most", max(times), 10))
    fleet.resize(3)
    times = sorted(stop_ms(fleet, f"stop-{number}") for number in range(stops))
    return [
        *figures,
        Figure("ms for a Stop across replicas, median", statistics.median(times)),
        Figure("ms for a Stop across replicas, p99", times[int(0.99 * (stops - 1))], 100),
    ]


def throughput(fleet, count, seconds):
    fleet.resize(count)
    tickets = [fleet.send(each, "flat out", seconds) for each in fleet.replicas]
    fleet.until(lambda: all(each.result for each in tickets))
    runs, used = map(sum, zip(*(each.result for each in tickets), strict=True))
    took = max(each.ended - each.sent for each in tickets)
    return [
        Figure(f"runs a second with {count} of the replicas", runs / took),
        Figure("ms of their processor time for a run", 1000 * used / runs),
    ]


def check(folder, faults=300, freeze_s=30, pause_s=1.2, repeats=3, stops=200, flat_out_s=5):
    with Server(durable=True) as server, Fleet(server.new_database(), folder) as fleet:
        figures = throughput(fleet, 1, flat_out_s) + throughput(fleet, 2, flat_out_s)
        figures += latencies(fleet, repeats, stops) + deploy(fleet, repeats, pause_s)
        return figures + survive(fleet, server, faults, freeze_s, pause_s)
