"""A store with all that one can hold, in SQLite since format 3 and in PostgreSQL since format 4.

A format's samples are written once, by running this module, and never again.
"""

import tempfile
from pathlib import Path

from loopl_actors import (
    Agent,
    Deferred,
    Message,
    Prompt,
    ToolContext,
    events,
    memory,
    recall,
    tool,
)
from loopl_actors.storage.schema import FORMAT
from loopl_actors.testing import ScriptedModel
from tests.soak.kit import Inbox, obey, until_parked
from tests.support import postgres
from tests.support.pictures import RED

CENTURY_S = 100 * 365 * 86400


def sample(number, suffix=".db"):
    return Path(__file__).with_name(f"format-{number}-full{suffix}")


def formats(first, suffix=".db"):
    """The newest format gets its samples when it is released."""
    return [n for n in range(first, FORMAT + 1) if n < FORMAT or sample(n, suffix).exists()]


def full_agent(store):
    def count(ctx: ToolContext) -> int:
        """Count."""
        ctx.state["count"] = ctx.state.get("count", 0) + 1
        return ctx.state["count"]

    def build() -> Deferred:
        """Build."""
        return Deferred(timeout=CENTURY_S)

    gated = tool(count, name="gated", needs_approval=True)
    tools = [count, gated, build, recall, *memory(lambda context: "team")]
    return Agent(ScriptedModel(obey), tools=tools, store=store)


def write(store):
    with full_agent(store) as agent:
        agent.replace_messages("long", [Message("user", "The zebra is called Stripes. \0 猫")])
        agent.replace_messages("long", [Message("user", "A summary.")])
        agent('call recall {"query": "zebra"}', conversation="long")
        agent("What is this?", conversation="picture", images=[RED])
        agent.schedule("tick", conversation="ticks", schedule_id="rare", every=CENTURY_S)
        for event in agent.stream("call gated", conversation="state"):
            if isinstance(event, events.ApprovalNeeded):
                agent.decide(event.approval_id, True, by="ops")
        agent.supervisor.tell(Prompt("call build", "late", inbox := Inbox()))
        inbox.take(events.ResultNeeded)
        for text in ("The office is in Oslo.", "A mistake."):
            agent(f'call keep_note {{"text": "{text}"}}', conversation="notes")
        agent('call drop_note {"id": "note_2"}', conversation="notes")
        until_parked(agent)


def check(store):
    """All that `write` stored is there, and more can be added to it."""
    with full_agent(store) as agent:
        # This note is the first new passage, so it would get the number of the dropped one.
        agent('call keep_note {"text": "The lab is in Lima."}', conversation="new")
        for city in ("Oslo", "Lima"):
            found = agent(f'call find_notes {{"query": "{city.upper()}"}}', conversation=city)
            assert f"is in {city}." in found.text
        assert agent.history("long")[0].text.endswith("\0 猫")
        assert "Stripes" in agent('call recall {"query": "zebra"}', conversation="long").text
        assert agent.image(RED.id).data == RED.data
        assert [each.schedule_id for each in agent.schedules()] == ["rare"]
        assert [each.by for each in agent.decisions()] == ["ops"]
        assert agent("call count", conversation="state").text == "2"
        assert [run.conversation for run in agent.runs(limit=2)] == ["long", "state"]
        (waiting,) = agent.pending()
        assert agent.deliver(waiting.tool_use_id, "green") == "applied"
        assert [result.text for result in agent.resume("late")] == ["green"]


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        write(store := Path(folder, "agent.db"))
        with sample(FORMAT).open("xb") as kept:
            kept.write(store.read_bytes())
    with postgres.Server() as server, sample(FORMAT, ".sql").open("x", encoding="utf-8") as dump:
        write(url := server.new_database())
        dump.write(postgres.dump(url))
