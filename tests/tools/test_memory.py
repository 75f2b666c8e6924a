"""Notes that outlast a conversation, and whose they are."""

import pytest

from loopl_actors import Agent, AgentConfig, Prompt, hook, hooks, memory
from loopl_actors.hooks import AfterToolCallEvent
from tests.support.lookups import call, obedient, offers, on_disk

ANA, BEN = {"user": "ana"}, {"user": 7}


def noting(store=None, **options):
    return Agent(obedient(), tools=memory(lambda context: context["user"]), store=store, **options)


def test_a_note_is_kept_found_offered_and_dropped(store):
    with noting(store) as agent:
        for text in ("Ana is allergic to peanuts.", "Ana cycles.", " Ana cycles.\n"):
            call(agent, "keep_note", "first", ANA, text=text)
    with noting(store) as agent:
        (offer,) = offers(agent("What is my allergy?", context=ANA).messages)
        assert "peanuts" in offer.text and "cycles" not in offer.text
        assert not offers(agent("What is the time?", conversation="b", context=ANA).messages)
        found = call(agent, "find_notes", "c", ANA, query="peanut")
        assert found == 'note_1: "Ana is allergic to peanuts."'
        assert "no note" in call(agent, "drop_note", "d", BEN, id="note_1")
        assert "deleted" in call(agent, "drop_note", "c", ANA, id="note_1")
        call(agent, "keep_note", "c", ANA, text="Ana sings.")
        assert call(agent, "find_notes", "c", ANA) == 'note_3: "Ana sings."\nnote_2: "Ana cycles."'
        assert "1 to 1000" in call(agent, "keep_note", "c", ANA, text="x" * 1001)


@pytest.mark.parametrize("insisted", [None, True])
@pytest.mark.parametrize(
    ("kind", "field", "value"),
    [
        (hooks.BeforeToolCallEvent, "cancel_tool", True),
        (hooks.BeforeToolCallEvent, "needs_approval", True),
        (hooks.BeforeToolsEvent, "cancel", True),
        (hooks.BeforeModelCallEvent, "tools", []),
    ],
)
def test_an_offer_does_not_go_round_a_hook_that_denies_the_tool(
    store, kind, field, value, insisted
):
    with noting(store) as agent:
        call(agent, "keep_note", "first", ANA, text="The code is 4821.")
    deny = hook(kind)(lambda event: setattr(event, field, value))
    with noting(store, hooks=[deny], config=AgentConfig(offer_matches=insisted)) as agent:
        assert bool(offers(agent("What is the code?", context=ANA).messages)) == bool(insisted)


@pytest.mark.parametrize("context", [None, {}, {"user": None}, {"user": ""}])
def test_a_prompt_with_no_scope_gets_no_notes(context):
    with noting() as agent:
        for name in ("ana", "None"):
            call(agent, "keep_note", name, {"user": name}, text="The code is 4821.")
        assert not offers(agent("What is the code?", context=context).messages)
        assert "no scope" in call(agent, "find_notes", context=context)
        assert "no scope" in call(agent, "keep_note", context=context, text="Mine.")


def test_a_bad_scope_is_named_and_stops_no_run():
    with pytest.raises(ValueError, match="a scope must be"):
        memory(None)
    with noting() as agent:
        assert "a scope must be" in call(agent, "find_notes", context={"user": ["ana"]})
        with pytest.raises(ValueError, match="a scope must be"):
            agent.forget_notes("")


def test_forgetting_a_conversation_leaves_its_notes_and_forgetting_notes_leaves_others(store):
    with noting(store) as agent:
        call(agent, "keep_note", "a", ANA, text="SAFFRON")
        call(agent, "keep_note", "b", BEN, text="JUNIPER")
        agent.forget("a", "b")
        assert b"JUNIPER" in on_disk(store)
        agent.forget_notes("7")
        assert b"JUNIPER" not in on_disk(store) and b"notes:7" not in on_disk(store)
        assert "SAFFRON" in call(agent, "find_notes", "a", ANA)


def test_a_note_whose_call_was_cut_off_is_kept_once(store, hang, inbox):
    with noting(store, hooks=[hook(AfterToolCallEvent)(lambda event: hang())]) as agent:
        agent.supervisor.tell(Prompt('["keep_note", {"text": "Once."}]', "a", inbox, context=ANA))
        hang.reached()
    with noting(store) as agent:
        assert [result.text for result in agent.resume()] == ["The note is kept."]
        assert call(agent, "find_notes", "b", ANA) == 'note_1: "Once."'
