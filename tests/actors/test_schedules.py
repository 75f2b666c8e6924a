"""Schedules through `Agent` and messages. Their stories in time are in scenarios/schedules."""

import asyncio
import contextlib
import contextvars
import time
from datetime import UTC, datetime, timedelta
from zoneinfo import ZoneInfo

import msgspec
import pytest
import tzlocal
from hypothesis import given, strategies as st

from loopl_actors import (
    Agent,
    Forget,
    GetSchedules,
    RefusedError,
    Schedule,
    Schedules,
    StoreError,
    ToolContext,
    Unschedule,
)
from loopl_actors.protocol import queries, records
from loopl_actors.protocol.timing import Timing
from loopl_actors.runtime.clock import SystemClock
from loopl_actors.storage import open_store
from loopl_actors.storage.sqlite.store import SQLiteStore
from loopl_actors.testing import RecordingAgent, ScriptedModel, VirtualClock, replay
from tests.soak.kit import PATIENCE_S, obey
from tests.storage.test_format import SAMPLES, sample
from tests.support.lookups import on_disk

SENDER = contextvars.ContextVar("sender", default="the daemon")


def test_a_tick_has_the_prompts_keywords_and_no_senders_variables(start, inbox):
    class Who(msgspec.Struct):
        user: str
        sender: str

    def who(ctx: ToolContext) -> Who:
        """Say who asks."""
        return Who(ctx.context["user"], SENDER.get())

    def schedule():
        SENDER.set("a request")
        return agent.schedule(
            "call who", every=timedelta(hours=1), context={"user": "ops"}, output=Who
        )

    agent = start(tools=[who], clock=(clock := VirtualClock()))
    agent.subscribe(inbox)
    info = contextvars.copy_context().run(schedule)
    assert (info.next_tick, info.every, info.dormant) == (3600, 3600, False)
    clock.advance(3600)
    result = inbox.result()
    assert result.output == {"user": "ops", "sender": "the daemon"}
    assert result.run_id == f"{info.schedule_id}@1970-01-01T01:00:00Z"
    assert [(s.last_run_id, s.next_tick) for s in agent.schedules()] == [(result.run_id, 7200)]
    assert [agent.unschedule(info.schedule_id) for _ in range(2)] == [True, False]


def test_a_tick_is_background_work_unless_told_otherwise(start, inbox):
    agent = start(ScriptedModel(lambda request: request.priority))
    agent.subscribe(inbox)
    agent.schedule("Go.", at=1)
    assert inbox.result().text == "background"
    agent.schedule("Go.", at=2, priority="interactive")
    assert inbox.result().text == "interactive"


def test_the_same_call_at_each_start_makes_one_schedule(start, store):
    for now in (0, 30):
        with start(store=store, clock=VirtualClock(now)) as agent:
            agent.schedule("Check.", every=60)
            agent.schedule("Check.", every=60, conversation="other")
            assert [each.next_tick for each in agent.schedules()] == [60, 60]
            assert len(agent.schedules("other")) == 1 and agent.status().dormant == 0


def test_only_the_schedules_that_were_sent_again_tick_before_resume(start, store, inbox):
    with start(store=store, clock=VirtualClock()) as agent:
        for name in "abc":
            agent.schedule(name, schedule_id=name, every=60)
    agent = start(store=store, clock=(clock := VirtualClock()))
    agent.subscribe(inbox)
    agent.schedule("b", schedule_id="b", every=60)
    agent.unschedule("c")
    clock.advance(60)
    assert inbox.result().text == "b" and agent.status().dormant == 1
    assert [(s.text, s.dormant) for s in agent.schedules()] == [("a", True), ("b", False)]
    assert agent.resume() == [] and inbox.result().text == "a"


def test_commands_that_nobody_waits_for_take_effect_in_order(start, store, inbox):
    agent = start(store=store)
    for command in (
        Schedule("1", "x", schedule_id="a", every=1000),
        Unschedule("a"),
        Schedule("2", "y", schedule_id="a", every=2000),
        Schedule("3", "z", schedule_id="a", every=3000),
        Schedule("4", "gone", schedule_id="b", every=1000),
        Unschedule("b"),
        Forget("kept"),
        Schedule("5", "kept", schedule_id="c", every=4000),
        GetSchedules(reply_to=inbox),
    ):
        agent.supervisor.tell(command)
    assert [each.text for each in inbox.take(Schedules).schedules] == ["3", "5"]


def test_each_command_is_answered_however_soon_the_shutdown_follows(start, store, inbox):
    with start(store=store) as agent:
        for number in range(20):
            agent.supervisor.tell(Schedule("Go.", str(number), inbox, "same", every=1000))
            agent.supervisor.tell(Unschedule("same", inbox))
            agent.supervisor.tell(GetSchedules(reply_to=inbox))
    assert len(inbox.seen) == 60
    with pytest.raises(RefusedError):
        agent.schedule("Late.", every=1)


def test_a_tool_schedules_a_prompt_to_its_own_conversation(start, inbox):
    def remind(text: str) -> str:
        """Remind the user."""
        return agent.schedule(text, at=datetime.now(UTC)).schedule_id

    agent = start(tools=[remind])
    agent.subscribe(inbox)
    name = agent('call remind {"text": "Tea."}').text
    inbox.result()
    assert inbox.result().run_id.startswith(f"{name}@") and agent.schedules() == []


def test_ticks_run_async_tools_on_the_hosts_loop():
    async def main():
        loops = asyncio.Queue()

        async def note() -> None:
            """Note the loop."""
            loops.put_nowait(asyncio.get_running_loop())

        async with Agent(ScriptedModel(obey), tools=[note]) as agent:
            agent.schedule("call note", every=0.01)
            seen = [await asyncio.wait_for(loops.get(), PATIENCE_S) for _ in range(2)]
        assert seen == [asyncio.get_running_loop()] * 2

    asyncio.run(main())


@pytest.mark.parametrize("number", SAMPLES)
def test_forget_leaves_no_byte_of_a_schedule_in_a_migrated_store(start, store, number):
    store.write_bytes(sample(number).read_bytes())
    agent = start(store=store)
    agent.schedule("SECRET text", conversation="x", schedule_id="SECRET id", every=1000)
    agent.schedule("Mine.", conversation="y", every=1000)
    assert b"SECRET" in on_disk(store)
    agent.forget("x")
    assert b"SECRET" not in on_disk(store)
    assert [each.text for each in agent.schedules()] == ["Mine."]


def test_of_two_changes_that_read_the_same_schedule_only_one_is_committed():
    def batch(conversation, revision):
        how = records.RunSpec("", "Go."), Timing(every=5), "once", "queue", "me"
        schedule = records.StoredSchedule("a", conversation, *how, due=5, revision=revision)
        return [records.Batch(conversation, 1, 0, (schedule,))]

    with contextlib.closing(open_store(None)) as store:
        store.commit(batch("x", 1))
        store.commit(batch("y", 2))
        with pytest.raises(StoreError, match="at the same time"):
            store.commit(batch("z", 2))
        assert store.read(queries.ReadSchedule("a")).conversation == "y"
        assert store.read(queries.LocateWait("schedule:a")) == "y"


def test_a_recording_replays_its_schedules(tmp_path, inbox):
    path, clock = tmp_path / "run.yaml", VirtualClock(1_900_000_000.25)
    with RecordingAgent(path, ScriptedModel(obey), clock=clock) as agent:
        agent.subscribe(inbox)
        agent.schedule("Often.", schedule_id="often", every=100)
        agent.schedule("Once.", at=clock.now() + 150, conversation="b")
        agent.schedule("Daily.", cron="0 7 * * *", timezone="Asia/Tokyo", missed="skip")
        for seconds in (100, 50, 50):
            clock.advance(seconds)
            inbox.result()
        clock.advance(10)
        agent.unschedule("often")
    report = replay(path)
    assert report, f"{report}\n{path.read_text()}"
    texts = [entry.fields["text"] for entry in report.trace if entry.kind == "Finished"]
    assert texts == ["Often.", "Once.", "Often."]


def test_a_scenario_whose_schedule_never_ends_says_so(tmp_path, monkeypatch):
    monkeypatch.setattr("loopl_actors.testing.scenario.stage.MAX_JUMPS", 20)
    (path := tmp_path / "endless.yaml").write_text(
        "loopl: 1\nmodel: {takes: 1000}\nsteps:\n  - schedule: {text: Go., every: 1}\n"
    )
    assert "endless.yaml:4: this schedule never ends" in str(replay(path))


def test_a_tick_comes_though_the_clock_goes_back_just_as_it_is_due(start, inbox, monkeypatch, hang):
    read = SQLiteStore.read

    def slow(store, query):
        if isinstance(query, queries.ReadSchedule):
            hang()
        return read(store, query)

    agent = start(clock=(clock := VirtualClock()))
    agent.subscribe(inbox)
    agent.schedule("Hello.", every=60)
    monkeypatch.setattr(SQLiteStore, "read", slow)
    clock.advance(60)
    hang.reached()
    clock.set_time(59)
    hang.release()
    agent.history()
    clock.advance(1)
    assert inbox.result().text == "Hello."


def test_the_real_clock_reports_that_it_went_back(monkeypatch, inbox):
    with contextlib.closing(SystemClock()) as clock:
        clock.on_set_back(lambda: inbox.tell("back"))
        monkeypatch.setattr(clock, "now", lambda: time.time() - 3600)
        clock.call_later(0, lambda: None)
        assert inbox.take() == "back"


def test_cron_is_in_this_machines_zone_unless_it_names_one():
    assert Schedule("Go.", cron=" 0  7 * * *\r\n").timing == Timing(
        cron="0 7 * * *", timezone=str(tzlocal.get_localzone())
    )
    assert (
        Schedule("Go.", cron="0 7 * * *", timezone=ZoneInfo("Asia/Tokyo")).timezone == "Asia/Tokyo"
    )


@pytest.mark.parametrize(
    ("keywords", "words"),
    [
        ({}, "give one of at, every and cron"),
        ({"every": 5, "cron": "* * * * *"}, "give one of"),
        ({"at": datetime(2030, 1, 1)}, "no time zone; give it a tzinfo"),
        ({"at": "2030-01-01"}, "must be a datetime"),
        ({"at": 1.9e12}, "no date; count in seconds"),
        ({"every": 0}, "from 0.001 seconds"),
        ({"every": float("nan")}, "from 0.001 seconds"),
        ({"every": "5m"}, "seconds or a timedelta"),
        ({"every": 5, "timezone": "UTC"}, "timezone is for cron"),
        ({"cron": "0 25 * * *"}, "bad hour; give the minute, hour"),
        ({"cron": "0 0 7 * * *"}, "it has 6 fields"),
        ({"cron": "0 0 30 2 *"}, "bad day-of-month"),
        ({"cron": "0 0 */30 2 MON#3"}, "no date matches"),
        ({"cron": "0 7 * * *", "timezone": "oslo"}, "not known; .* such as 'Europe/Oslo'"),
        ({"cron": "0 7 * * *", "timezone": "America/New York"}, "'America/New_York'"),
        ({"cron": "0 7 * * *", "timezone": "Europe"}, "not known"),
        ({"cron": "0 7 * * *", "timezone": ""}, "not known"),
        ({"every": 5, "missed": "all"}, "missed"),
        ({"every": 5, "text": " "}, "needs the text"),
        ({"every": 5, "schedule_id": "a\nb"}, "printable"),
        ({"every": 5, "schedule_id": "a" * 901}, "shorten it"),
    ],
)
def test_a_bad_schedule_raises_where_it_is_made(keywords, words):
    with pytest.raises((ValueError, TypeError), match=words):
        Schedule(**{"text": "Go."} | keywords)


# Each zone with a day on which its clocks change: at night, at midnight, or by half an hour.
CHANGES = [
    ("Europe/Oslo", datetime(2024, 3, 31)),
    ("Europe/Oslo", datetime(2024, 10, 27)),
    ("America/Santiago", datetime(2024, 4, 7)),
    ("America/Santiago", datetime(2024, 9, 8)),
    ("Australia/Lord_Howe", datetime(2024, 4, 7)),
    ("Australia/Lord_Howe", datetime(2024, 10, 6)),
]


@given(st.sampled_from(CHANGES), st.sampled_from([23, 0, 1, 2, 3]), st.sampled_from([0, 15, 45]))
def test_a_fixed_time_comes_once_a_day_whenever_one_asks(change, hour, minute):
    zone, day = ZoneInfo(change[0]), change[1]
    timing = Timing(cron=f"{minute} {hour} * * *", timezone=zone.key)
    noon = (day - timedelta(hours=36)).replace(tzinfo=zone).timestamp()
    moments = [noon + 1200 * step for step in range(3 * 72)]
    ticks = [timing.after(moment, 0) for moment in moments]
    assert all(map(float.__gt__, ticks, moments)) and ticks == sorted(ticks)
    days = [datetime.fromtimestamp(tick, zone).toordinal() for tick in sorted(set(ticks))]
    assert days == list(range(days[0], days[0] + 4))
