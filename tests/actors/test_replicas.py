"""Supervisors that share a PostgreSQL store. `tests/soak/replicas.py` kills and freezes them."""

import contextlib
import contextvars
import threading
import time
from dataclasses import dataclass
from unittest.mock import Mock

import psycopg
import pytest

from loopl_actors import (
    Agent,
    BusyError,
    Deferred,
    ModelUnavailableError,
    Prompt,
    RefusedError,
    Schedule,
    Shutdown,
    StoreError,
    ToolContext,
    ToolUse,
    Unschedule,
    events,
    sub_agent,
    tool,
)
from loopl_actors.protocol.answers import Schedules
from loopl_actors.storage.postgres.channel import SUPERVISING
from loopl_actors.testing import ScriptedModel, VirtualClock
from tests.soak.kit import PATIENCE_S, Inbox, first_result, obey, until, until_parked
from tests.soak.ticks import UNCERTAIN
from tests.support.pictures import picture
from tests.support.postgres import execute
from tests.support.proxy import Proxy

LIVE_DAEMONS = "SELECT FROM loopl.peers WHERE daemon AND loopl.alive(address)"
COMPANY = f"""SELECT mode FROM pg_locks WHERE (classid, objid) = ({SUPERVISING})
    AND database = (SELECT oid FROM pg_database WHERE datname = current_database())"""


class Caching(ScriptedModel):
    def __init__(self, script=obey):
        super().__init__(script)
        self.forgotten = []

    def forget(self, conversation, store):
        self.forgotten.append(conversation)


@pytest.fixture
def replica(postgres_url, start, stuck):
    """Starts a replica whose tool `where` gives its name."""

    def replica(name, model=None, more=(), **parts):
        def where() -> str:
            """Say which replica this is."""
            return name

        @tool(needs_approval=True)
        def deploy() -> str:
            """Deploy."""
            return name

        def build() -> Deferred:
            """Build."""
            return Deferred(timeout=3600)

        helper = sub_agent("helper", "Helps.", tools=[deploy, stuck])
        tools = [where, deploy, build, stuck, helper, *more]
        return start(model or Caching(), tools=tools, **{"store": postgres_url, **parts})

    return replica


@pytest.fixture
def a(replica):
    return replica("a")


@pytest.fixture
def b(replica):
    return replica("b")


@pytest.fixture
def owners(postgres_url):
    return lambda: dict(execute(postgres_url, "SELECT conversation, owner FROM loopl.owners"))


def send(agent, text, **options):
    agent.supervisor.tell(Prompt(text, reply_to=(inbox := Inbox()), **options))
    return inbox


def until_acquainted(agent):
    until(lambda: len(agent.supervisor._actor_weakref()._remoting.daemons) == 2)


def disown(url, tell=True):
    """What a claim does to an owner that is dead, here to one that is not."""
    sql = "UPDATE loopl.owners SET owner = ''"
    execute(url, sql + "; DELETE FROM loopl.replicas" * tell)


def test_an_idle_conversation_runs_wherever_it_is_prompted(a, b, owners):
    assert [agent("call where").text for agent in (a, b, a)] == ["a", "b", "a"]
    b.stop("never used")
    assert b.messages("never used") == []
    assert [each.conversation for each in b.conversations()] == ["default"]
    until(lambda: not owners())


def test_prompts_for_a_busy_conversation_go_to_its_owner_in_order(a, b, hang):
    @dataclass
    class Point:
        x: int

    send(a, "call stuck")
    hang.reached()
    inboxes = [send(b, f"number {number}") for number in range(10)]
    typed, placed = send(b, '{"x": 1}', output=Point), send(b, "call where")
    assert send(b, "Now.", if_busy="reject").result().reason == "busy"
    assert [run.state for run in b.runs()] == ["running"] + ["queued"] * 12
    assert len(b.runs(state="queued")) == 12 and not b.runs("default", state="suspended")
    assert b.status().dormant == 0 and b.resume() == []
    hang.release()
    assert (typed.result().output, placed.result().text) == (Point(1), "a")
    said = [message.text for message in b.history() if message.role == "assistant"]
    assert said[2:12] == [inbox.result().text for inbox in inboxes]
    assert len(placed.all(events.Accepted)) == len(placed.all(events.ToolFinished)) == 1


def test_replicas_that_prompt_a_new_conversation_at_once_lose_nothing(a, b):
    sent = [send(agent, f"{name} {n}") for n in range(25) for name, agent in (("a", a), ("b", b))]
    assert all(inbox.result().outcome == "answered" for inbox in sent)
    said = [message.text for message in a.history() if message.role == "user"]
    for name in "ab":
        assert [text for text in said if text[0] == name] == [f"{name} {n}" for n in range(25)]


def test_a_forwarded_prompt_keeps_its_image(a, b, hang):
    send(a, "call stuck")
    hang.reached()
    image = picture()
    send(b, "Look.", images=[image]).take(events.Accepted)
    assert a.image(image.id).data == image.data


def test_stop_decide_and_deliver_reach_the_owner(a, b, hang):
    stopped, asked = send(a, "call stuck"), send(a, "call deploy", conversation="x")
    built = send(a, "call build", conversation="y")
    hang.reached()
    b.stop()
    assert stopped.result().reason == "cancelled"
    approval, call = asked.take(events.ApprovalNeeded), built.take(events.ResultNeeded)
    until_parked(a)
    assert (b.approvals(), b.pending()) == ([approval], [call])
    assert b.decide(approval.approval_id, True) == b.deliver(call.tool_use_id, "ok") == "applied"
    assert (asked.result().text, built.result().text) == ("a", "ok")
    assert b.decide(approval.approval_id, True) == "expired"


@pytest.mark.parametrize(("by", "status"), [("ana", "applied"), ("ben", "expired")])
def test_a_decision_whose_answer_is_lost_is_looked_up(a, b, hang, monkeypatch, by, status):
    approval = send(a, "call deploy").take(events.ApprovalNeeded)
    send(a, "call stuck").take(events.Accepted)
    if by != "ana":
        a.decide(approval.approval_id, True, by="ana")
    lost = iter([True])
    is_sent_back = "loopl_actors.actors.replicas.forwarding._is_sent_back"
    monkeypatch.setattr(is_sent_back, lambda reply: next(lost, False))
    assert b.decide(approval.approval_id, True, by=by) == status
    assert list(lost) == [] and [each.by for each in b.decisions()] == ["ana"]


def test_a_sender_that_leaves_cancels_its_forwarded_run(a, b, hang):
    send(a, "call stuck")
    hang.reached()
    stream = b.stream("Later.", run_id="left")
    assert isinstance(next(stream), events.Accepted)
    stream.close()
    assert until(lambda: a.runs(run_id="left")[0].result).reason == "cancelled"


def test_a_family_has_one_owner(a, b, owners):
    parent = send(a, 'call helper {"task": "call deploy"}')
    approval = parent.take(events.ApprovalNeeded)
    assert len(owners()) == 2 and len(set(owners().values())) == 1
    assert b.decide(approval.approval_id, True) == "applied"
    assert parent.result().text == "a"
    until(lambda: not owners())


def test_only_a_replica_that_was_sent_resume_takes_over(a, b, replica, hang):
    send(a, "call stuck")
    hang.reached()
    send(a, "call deploy", conversation="x").take(events.ApprovalNeeded)
    a.shutdown()
    assert b.decide(b.approvals()[0].approval_id, True) == "applied"
    assert b.status().dormant == 2 and {run.state for run in b.runs()} == {"suspended"}
    assert [result.text for result in replica("c").resume("x")] == ["c"]
    assert b.status().dormant == 1


def test_resume_keeps_taking_over_with_its_own_context_variables(a, replica, inbox):
    user = contextvars.ContextVar("user", default="nobody")

    def who() -> str:
        """Say whose run this is."""
        return user.get()

    send(a, 'call helper {"task": "call deploy"}').take(events.ApprovalNeeded)
    (b := replica("b", more=[who])).subscribe(inbox)
    a.tools.add(who)
    send(a, "call who", run_id="second").take(events.Accepted)
    contextvars.copy_context().run(lambda: (user.set("ops"), b.resume()))
    a.shutdown()
    assert b.decide(inbox.take(events.ApprovalNeeded).approval_id, True) == "applied"
    assert [inbox.result().text for _ in range(3)] == ["b", "b", "ops"]


def test_a_shutdown_hands_over_without_waiting_for_a_poll(replica, hang, inbox, monkeypatch):
    monkeypatch.setattr("loopl_actors.actors.replicas.failover.POLL_S", 10 * PATIENCE_S)
    a, b = replica("a"), replica("b")
    send(a, "call stuck")
    hang.reached()
    b.subscribe(inbox)
    b.resume()
    until_acquainted(b)
    a.shutdown()
    assert UNCERTAIN in inbox.result().text


def test_a_sender_follows_its_run_when_the_owner_shuts_down(a, b, hang):
    own = send(a, "call stuck")
    hang.reached()
    a.supervisor.tell(Shutdown(drain=PATIENCE_S))
    assert not a.status().accepting
    (inbox := send(b, "call where")).take(events.Accepted)
    a.shutdown()
    assert (own.result().reason, inbox.result().text) == ("shutdown", "b")
    assert len(inbox.all(events.Accepted)) == len(inbox.all(events.Terminal)) == 1


def test_a_replica_that_shuts_down_ends_the_prompts_that_it_forwarded(a, b, hang):
    send(a, "call stuck")
    hang.reached()
    inbox = send(b, "call where", run_id="kept")
    b.shutdown()
    assert not inbox.result().final and len(inbox.all(events.Terminal)) == 1
    hang.release()
    assert a("call where", run_id="kept").text == "a"


def test_a_drain_waits_for_a_forwarded_run(a, b, hang):
    send(a, "call stuck")
    hang.reached()
    (inbox := send(b, "call where")).take(events.Accepted)
    b.supervisor.tell(Shutdown(drain=PATIENCE_S))
    assert not b.status().accepting
    hang.release()
    assert inbox.result().text == "a"


def test_a_replica_that_has_lost_a_run_cancels_its_tool(replica, postgres_url, inbox):
    started, cancelled = threading.Event(), threading.Event()

    def wait(ctx: ToolContext) -> None:
        """Wait to be cancelled."""
        started.set()
        ctx.cancelled.wait()
        cancelled.set()

    (a := replica("a", more=[wait])).subscribe(inbox)
    sender = send(a, "call wait")
    assert started.wait(PATIENCE_S)
    disown(postgres_url)
    assert cancelled.wait(PATIENCE_S) and UNCERTAIN in first_result(sender.result()).content
    assert len(sender.all(events.Accepted)) == len(sender.all(events.Terminal)) == 1
    assert (inbox.result().reason, inbox.result().outcome) == ("taken_over", "answered")


@pytest.mark.parametrize("text", ["call deploy", 'call helper {"task": "call deploy"}'])
def test_the_sender_of_a_parked_run_follows_it_to_its_new_owner(a, b, postgres_url, text):
    approval = (sender := send(a, text)).take(events.ApprovalNeeded)
    until_parked(a)
    disown(postgres_url, tell=False)
    send(b, "Next.").take(events.Accepted)
    execute(postgres_url, "DELETE FROM loopl.replicas")
    assert sender.take(events.ApprovalNeeded) == approval
    assert a.decide(approval.approval_id, True) == "applied"
    assert sender.result().text == "b" and len(sender.all(events.Accepted)) == 1


def test_a_shutdown_ends_a_parked_run_that_it_only_then_finds_lost(a, b, postgres_url):
    (sender := send(a, "call deploy")).take(events.ApprovalNeeded)
    until_parked(a)
    disown(postgres_url, tell=False)
    send(b, "Next.").take(events.Accepted)
    a.shutdown()
    assert [end.result.reason for end in sender.all(events.Terminal)] == ["shutdown"]


def test_an_owner_that_cannot_be_reached_is_given_up(a, postgres_url, monkeypatch):
    monkeypatch.setattr("loopl_actors.actors.replicas.runner.ATTEMPTS", 3)
    with psycopg.connect(postgres_url, autocommit=True) as mute:
        mute.execute("SELECT pg_advisory_lock(hashtextextended('mute', 0))")
        mute.execute("INSERT INTO loopl.owners VALUES ('default', 'default', 'mute')")
        result = send(a, "Hello.").result()
    assert not result.final and "could not be reached" in result.summary


def test_an_owner_that_does_not_know_of_its_loss_cannot_commit(a, b, postgres_url, hang):
    first = send(a, "call stuck")
    hang.reached()
    disown(postgres_url, tell=False)
    approval = send(b, "call deploy").take(events.ApprovalNeeded)
    later = [send(a, "call where"), send(a, "Last.")]
    assert a.decide(approval.approval_id, True) == "applied"
    assert UNCERTAIN in first.result().text
    assert [inbox.result().text for inbox in later] == ["b", "Last."]
    assert all(len(inbox.all(events.Accepted)) == 1 for inbox in [first, *later])


def test_both_senders_of_a_prompt_whose_commit_is_lost_get_its_answer(a, b, postgres_url, hang):
    send(a, "call stuck")
    hang.reached()
    with psycopg.connect(postgres_url) as claim:  # It holds up the commit, which then loses.
        claim.execute("UPDATE loopl.owners SET owner = ''")
        senders = [send(b, "Twice.", run_id="same")]
        until(lambda: execute(postgres_url, "SELECT 1 FROM pg_locks WHERE NOT granted"))
        senders.append(send(a, "Twice.", run_id="same"))
        a.status()
    assert [sender.result().text for sender in senders] == ["Twice."] * 2
    assert len(a.runs()) == 2


def test_a_stop_is_not_lost_with_its_conversation(a, b, postgres_url, hang):
    send(a, "call stuck")
    hang.reached()
    disown(postgres_url, tell=False)
    (waiting := send(b, "call deploy", run_id="new")).take(events.ApprovalNeeded)
    a.stop(run_id="new")
    assert waiting.result().reason == "cancelled"


def test_a_former_owner_does_not_stop_the_new_owners_sub_agent(
    a, replica, postgres_url, hang, inbox
):
    def deploy_if_unsure(request):
        return ToolUse("deploy") if UNCERTAIN in str(reply := obey(request)) else reply

    a.subscribe(inbox)
    next(stream := a.stream('call helper {"task": "call stuck"}'))
    hang.reached()
    disown(postgres_url, tell=False)
    send(b := replica("b", Caching(deploy_if_unsure)), "Next.")
    (approval,) = until(b.approvals)
    stream.close()
    until(lambda: approval.conversation in {end.conversation for end in inbox.all(events.Terminal)})
    assert a.decide(approval.approval_id, True) == "applied"
    assert until(lambda: b.runs(approval.conversation)[0].result).text == "b"


def test_a_restart_of_the_database_takes_no_run_from_a_live_replica(a, b, postgres_server, hang):
    sender = send(a, "call stuck")
    hang.reached()
    b.resume()
    postgres_server.restart()
    (queued := send(b, "call where")).take(events.Accepted)
    hang.release()
    assert (sender.result().text, queued.result().text) == ("released", "a")


@pytest.mark.parametrize("text", ["call stuck", 'call helper {"task": "call stuck"}'])
def test_a_run_that_outwaits_the_database_goes_on_once_it_is_back(
    a, b, postgres_server, hang, inbox, monkeypatch, text
):
    monkeypatch.setattr("loopl_actors.storage.postgres.outage.WAIT_S", 0)
    sender = send(a, text)
    hang.reached()
    b.subscribe(inbox, "default")
    b.resume()
    postgres_server.stop()
    hang.release()
    assert sender.result().reason == "store_error" and a.status().store_error
    postgres_server.start()
    assert UNCERTAIN in inbox.result().text


def test_runs_that_were_at_work_are_taken_over_before_those_that_wait(a, b, hang, inbox):
    waiting = [send(a, "call build", conversation=f"a{number}") for number in range(250)]
    for sender in waiting:
        sender.take(events.ResultNeeded)
    until_parked(a)
    send(a, "call stuck", conversation="z")
    hang.reached()
    b.subscribe(inbox)
    b.resume()
    a.shutdown()
    until(lambda: len(inbox.all(events.ResultNeeded)) == 250 and inbox.all(events.Finished))
    assert [event.conversation for event in inbox.seen].index("z") < 250


def test_a_run_that_found_no_model_is_not_taken_over(replica, b, owners):
    b.resume()
    a = replica("a", Caching(lambda request: ModelUnavailableError("it is missing")))
    assert send(a, "Hello.").result().suspended
    until(lambda: not owners())
    assert b.status().dormant == 1
    assert [result.text for result in b.resume()] == ["Hello."]


def test_each_tick_runs_once_and_outlives_the_replica_that_scheduled_it(a, b, replica, inbox):
    c = replica("c")
    a.schedule("call where", schedule_id="often", every=0.05)
    until(lambda: not b.schedules()[0].dormant)
    assert b.status().dormant == 0
    a.shutdown()
    until(lambda: b.schedules()[0].dormant)
    assert b.status().dormant == 1 + len(b.runs(state="suspended"))
    for agent in b, c:
        agent.subscribe(inbox)
        agent.resume(wait=False)
    ticks = [inbox.result() for _ in range(10)]
    assert [tick.summary for tick in ticks if tick.reason] == []
    assert len({tick.run_id for tick in ticks}) == 10 and c.unschedule("often")


def test_a_schedule_is_changed_and_ticks_while_another_replica_owns_it(a, b, hang):
    send(a, "call stuck")
    hang.reached()
    b.schedule("Never.", schedule_id="never", every=3600)
    b.schedule("call where", schedule_id="once", at=time.time() + 0.05)
    (tick,) = until(lambda: b.runs(state="queued"))
    assert b.unschedule("never") and not a.schedules()
    hang.release()
    assert b("call where", run_id=tick.run_id).text == "a"


@contextlib.contextmanager
def commit_held_up(url, cause):
    """Meanwhile, the commit to the default conversation that `cause` leads to is under way."""
    with psycopg.connect(url) as db:
        db.execute("SELECT FROM loopl.conversations WHERE id = 'default' FOR NO KEY UPDATE")
        cause()
        until(lambda: execute(url, "SELECT 1 FROM pg_locks WHERE NOT granted"))
        yield


def minutely(conversation, reply_to=None):
    return Schedule(conversation, conversation, reply_to, schedule_id="same", every=60)


def test_two_replicas_that_create_one_schedule_harm_no_run(a, b, postgres_url, hang, inbox):
    sender = send(a, "call stuck")
    hang.reached()
    with commit_held_up(postgres_url, lambda: a.supervisor.tell(minutely("default", inbox))):
        b.supervisor.ask(minutely("other"))
    inbox.take(Schedules)
    hang.release()
    assert sender.result().text == "released"
    assert [(each.text, each.conversation) for each in b.schedules()] == [("other", "other")]
    assert b.schedules("default") == []


def test_a_schedule_that_moves_as_it_ticks_harms_no_run_and_ticks_once(
    replica, postgres_url, hang, inbox
):
    a, b = replica("a", clock=(clock := VirtualClock())), replica("b", clock=VirtualClock(60))
    sender = send(a, "call stuck")
    hang.reached()
    (first,) = a.supervisor.ask(minutely("default")).schedules
    with commit_held_up(postgres_url, lambda: clock.advance(60)):
        b.supervisor.tell(minutely("other", inbox))
        until(lambda: len(b.conversations()) == 2)
    (moved,) = inbox.take(Schedules).schedules
    hang.release()
    assert sender.result().text == "released" and len(b.runs("default")) == 2
    assert moved.conversation == "other" and moved.next_tick > first.next_tick
    assert b.schedules("other") == [moved]


def test_a_schedule_moves_into_a_conversation_that_another_replica_runs(a, b, hang, inbox):
    send(a, "call stuck")
    hang.reached()
    b.supervisor.ask(minutely("other"))
    b.supervisor.tell(minutely("default", inbox))
    (moved,) = inbox.take(Schedules).schedules
    assert moved.conversation == "default" and b.schedules() == [moved]


def test_a_move_whose_first_commit_is_lost_keeps_the_schedule(a, postgres_url, inbox):
    a.supervisor.ask(minutely("other"))
    with psycopg.connect(postgres_url) as db:
        db.execute("INSERT INTO loopl.conversations (id) VALUES ('default')")
        a.supervisor.tell(minutely("default", inbox))
        until(lambda: execute(postgres_url, "SELECT 1 FROM pg_locks WHERE NOT granted"))
        disown(postgres_url)
        db.rollback()
    (moved,) = inbox.take(Schedules).schedules
    assert moved.conversation == "default" and a.schedules() == [moved]


def test_a_schedule_that_moves_into_a_forgotten_conversation_harms_no_run(a, b, postgres_url, hang):
    sender = send(a, "call stuck")
    hang.reached()
    a.supervisor.ask(minutely("default"))
    with commit_held_up(postgres_url, lambda: a.supervisor.tell(minutely("other"))):
        execute(postgres_url, "DELETE FROM loopl.conversations WHERE id = 'other'")
    assert a.schedules() == []
    hang.release()
    assert sender.result().text == "released"


def test_unschedule_follows_a_schedule_that_is_moving(a, b, postgres_url, hang, inbox):
    send(a, "call stuck")
    hang.reached()
    a.supervisor.ask(minutely("default"))
    with commit_held_up(postgres_url, lambda: a.supervisor.tell(minutely("other"))):
        b.supervisor.tell(Unschedule("same", inbox))
        b.runs()  # The store answers in order, so `b` has found the schedule where it was.
    assert len(inbox.take(Schedules).schedules) == 1 and a.schedules() == []


def test_a_schedule_whose_ticks_could_not_be_stored_is_refused(a, hang):
    sender = send(a, "call stuck")
    hang.reached()
    name = "".join(chr(0x4E00 + n * 7919 % 20000) for n in range(900))
    with pytest.raises(RefusedError, match="bytes"):
        a.schedule("Never.", schedule_id=name, every=3600)
    hang.release()
    assert sender.result().text == "released"


def test_forget_reaches_every_model_and_spares_what_another_replica_runs(replica, hang, owners):
    models = Caching(), Caching()
    a, b = replica("a", models[0]), replica("b", models[1])
    a("Hello.", conversation="done")
    send(a, "call stuck")
    hang.reached()
    with pytest.raises(BusyError, match="default"):
        b.forget("done", "default")
    assert [model.forgotten for model in models] == [["done"], ["done"]]
    assert a.history("done") == [] and list(owners()) == ["default"]


def test_forget_reaches_the_others_from_a_replica_whose_connection_was_cut(replica, postgres_url):
    b = replica("b")
    sql = "SELECT pid FROM pg_stat_activity WHERE datname = current_database() AND pid <> %s"
    with psycopg.connect(postgres_url, autocommit=True) as db:
        sessions = db.execute(sql, [db.info.backend_pid]).fetchall()
        replica("a", model := Caching())("Hello.")
        for session in sessions:
            db.execute("SELECT pg_terminate_backend(%s)", session)
    b.forget("default")
    assert set(model.forgotten) == {"default"}


@pytest.mark.parametrize("used_again", [False, True])
def test_forget_reaches_a_replica_that_was_cut_off_once_it_is_back(
    b, replica, postgres_server, postgres_url, monkeypatch, used_again
):
    monkeypatch.setattr("loopl_actors.actors.replicas.model_caches.CHECK_S", 10 * PATIENCE_S)
    with (
        Proxy(postgres_server, postgres_url) as proxy,
        replica("a", model := Caching(), store=proxy.url) as a,
    ):
        for name in "kept", "gone":
            a("Hello.", conversation=name)
        working, proxy.to_server = proxy.to_server, lambda chunk: None
        until(lambda: len(execute(postgres_url, LIVE_DAEMONS)) == 1)
        b.forget("gone")
        if used_again:
            b("Another.", conversation="gone")
        proxy.to_server = working
        assert set(until(lambda: model.forgotten)) == {"gone"}


def test_a_model_forgets_what_was_erased_without_word_to_it(replica, postgres_url, monkeypatch):
    """As when its replica came back between a `Forget`'s word to the models and its deletion."""
    monkeypatch.setattr("loopl_actors.actors.replicas.model_caches.CHECK_S", 0.01)
    a = replica("a", model := Caching())
    for name in "kept", "gone":
        a("Hello.", conversation=name)
    execute(postgres_url, "DELETE FROM loopl.conversations WHERE id = 'gone'")
    assert set(until(lambda: model.forgotten)) == {"gone"}


def test_a_model_forgets_as_soon_as_a_later_conversation_of_that_name_is_idle(
    b, replica, postgres_url, monkeypatch, hang, owners
):
    monkeypatch.setattr("loopl_actors.actors.replicas.model_caches.CHECK_S", 10 * PATIENCE_S)
    a = replica("a", model := Caching())
    until_acquainted(a)
    for name in "default", "gone":
        a("Hello.", conversation=name)
    until(lambda: not owners())
    execute(postgres_url, "DELETE FROM loopl.conversations WHERE id = 'default'")
    sender = send(a, "call stuck")
    hang.reached()
    execute(postgres_url, "DELETE FROM loopl.conversations WHERE id = 'gone'")
    b.shutdown()  # A change of company has `a` check.
    until(lambda: "gone" in model.forgotten)
    hang.release()
    assert sender.result().text == "released"
    until(lambda: "default" in model.forgotten)


def test_daemons_that_were_cut_off_go_on_beside_a_private_agent(
    replica, postgres_server, postgres_url, hang
):
    with (
        Proxy(postgres_server, postgres_url) as proxy,
        replica("a", store=proxy.url) as a,
        replica("b", store=proxy.url) as b,
    ):
        b.resume()
        working, proxy.to_server = proxy.to_server, lambda chunk: None
        until(lambda: not execute(postgres_url, COMPANY))
        with replica("private", private=True) as private:
            proxy.to_server = working
            until(lambda: len(execute(postgres_url, LIVE_DAEMONS)) == 2)
            send(a, "call stuck")
            hang.reached()
            a.shutdown(drain=0)
            until(lambda: b.runs(state="finished"))
            with Agent.connect(postgres_url) as client:
                assert client("call where").text == "b"
            assert private("call where", conversation="own").text == "private"
        until(lambda: execute(postgres_url, COMPANY) == [("ShareLock",)])
        with pytest.raises(StoreError, match="in use"):
            replica("late", private=True)


def test_a_private_agent_runs_no_prompt_of_a_daemon_that_is_back(
    replica, postgres_server, postgres_url, hang
):
    with Proxy(postgres_server, postgres_url) as proxy, replica("a", store=proxy.url) as a:
        working, proxy.to_server = proxy.to_server, lambda chunk: None
        until(lambda: not execute(postgres_url, COMPANY))
        own = send(replica("private", private=True), "call stuck")
        hang.reached()
        proxy.to_server = working
        until(lambda: execute(postgres_url, LIVE_DAEMONS))
        forwarder = a.supervisor._actor_weakref()._cluster.replica.forwarder
        forwarder.send = Mock(wraps=forwarder.send)
        sender = send(a, "call where")
        until(lambda: forwarder.send.call_count > 1)
        hang.release()
        assert (own.result().text, sender.result().text) == ("released", "a")
