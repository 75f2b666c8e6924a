"""On SmolLM3, a scheduled prompt calls a tool, and a run that asked its user outlasts a restart."""

from loopl_actors import Agent, AgentConfig, Budget, LocalModel, Prompt, Resume, ask_user, events
from tests.soak.kit import Figure, Inbox

MODEL = "HuggingFaceTB/SmolLM3-3B"
BOUNDED = AgentConfig(budget=Budget(max_iterations=4, max_generated_tokens=300))


def disk_free(path: str) -> str:
    """Say how much space is free on the disk that holds a path."""
    return "137 GB" if path == "/data" else "no such path"


def wait_for(inbox, kind):
    return inbox.take(kind, timeout=900)


def scheduled(model, store):
    """The schedule is stored by one agent, and its tick is run by the next."""
    with Agent(model, tools=[disk_free], store=store, config=BOUNDED) as agent:
        agent.schedule("How much space is free on /data?", conversation="ops", every=5)
    with Agent(model, tools=[disk_free], store=store, config=BOUNDED) as agent:
        agent.subscribe(inbox := Inbox())
        agent.resume(wait=False)
        wait_for(inbox, events.Accepted)
        agent.unschedule(agent.schedules()[0].schedule_id)
        result = wait_for(inbox, events.Terminal).result
    calls = [(event.tool_use.name, event.tool_use.input) for event in inbox.all(events.ToolStarted)]
    print(f"  called {calls}, and said {result.text!r}")
    assert calls == [("disk_free", {"path": "/data"})] and "137" in result.text, result
    return result


def asked(model, store):
    text = "How much space is free on my backup disk? Ask me for its path first."
    with Agent(model, tools=[ask_user, disk_free], store=store, config=BOUNDED) as agent:
        agent.supervisor.tell(Prompt(text, "chat", inbox := Inbox()))
        question = wait_for(inbox, events.ResultNeeded | events.Terminal)
        assert isinstance(question, events.ResultNeeded), question
    with Agent(model, tools=[ask_user, disk_free], store=store, config=BOUNDED) as agent:
        (call,) = agent.pending()
        assert agent.deliver(call.tool_use_id, "/data") == "applied"
        agent.supervisor.tell(Resume(reply_to=(inbox := Inbox())))
        last = wait_for(inbox, events.ResultNeeded | events.Terminal)
    assert isinstance(last, events.Finished), last
    print(f"  asked {call.tool_use.input}, and said {last.result.text!r}")
    assert "137" in last.result.text and last.result.metrics.tool_calls == 2, last
    return last.result


def check(folder, threads=None):
    with LocalModel(MODEL, context_length=2048, temperature=0, threads=threads) as model:
        results = scheduled(model, folder / "ops.db"), asked(model, folder / "chat.db")
    return [
        Figure("tool calls of the scheduled prompt", results[0].metrics.tool_calls),
        Figure("tool calls of the run that asked", results[1].metrics.tool_calls),
    ]
