import itertools

import pytest

from loopl_actors import (
    Agent,
    AgentConfig,
    ContextWindowOverflowError,
    EventLoopError,
    Message,
    Prompt,
    RefusedError,
    SlidingWindowConversationManager,
    ToolResult,
    ToolUse,
    Usage,
    calculator,
    events,
    hook,
    hooks,
    tool,
    trim_history,
)
from loopl_actors.testing import ScriptedModel
from tests.support.helpers import results


def strict(script, context_length, chars_per_token=2):
    """A model that counts tokens in its own way, and refuses what does not fit."""

    def checked(request):
        texts = [m.text for m in request.messages] + [r.content for r in results(request.messages)]
        tokens = 100 + sum(10 + len(text) // chars_per_token for text in texts)
        if tokens > context_length:
            return ContextWindowOverflowError("too long")
        return [script(request), Usage(tokens, 1)]

    return ScriptedModel(checked, context_length)


def test_ten_thousand_cycles_in_a_small_context():
    cycles = itertools.count(1)

    def script(request):
        assert request.messages[0].text == "count files"
        n = next(cycles)
        return ToolUse("calculator", {"expression": f"{n}"}) if n <= 10_000 else "Done"

    with Agent(strict(script, 2048), tools=[calculator]) as agent:
        seen = [e for e in agent.stream("count files") if not isinstance(e, events.Delta)]
        assert len(agent.history()) == len(seen[-1].result.messages) == 20_002
        assert len(agent.messages()) < 200
    assert seen[-1].result.metrics.tool_calls == 10_000
    # Cuts are rare and deep, since each one costs a prefill.
    assert 0 < sum(isinstance(event, events.ContextReduced) for event in seen) < 10_000 / 15


@pytest.mark.parametrize("chars_per_token", [1, 2, 6])
def test_a_large_result_keeps_its_ends_and_the_earlier_turns(chars_per_token):
    text = "HEAD" + "x" * 90_000 + "TAIL"

    def script(request):
        return ToolUse("read") if request.messages[-1].text == "Read it" else "ok"

    def read():
        return text

    with Agent(strict(script, 2048, chars_per_token), tools=[read]) as agent:
        agent("My name is in this turn")
        agent("Read it")
        (seen,), (kept,) = results(agent.messages()), results(agent.history())
        assert agent.messages()[0].text == "My name is in this turn"
    assert kept.content == text
    assert seen.content.startswith("HEAD") and seen.content.endswith("TAIL")
    (note,) = [line for line in seen.content.splitlines() if "left out" in line]
    assert f"[{len(text) - len(seen.content) + len(note) + 2} characters" in note


def test_a_prompt_that_can_never_fit_costs_the_window_nothing():
    with Agent(strict(lambda request: "ok", 2048)) as agent:
        agent("Remember this")
        before = agent.messages()
        with pytest.raises(ContextWindowOverflowError, match="Shorten"):
            agent("x" * 10_000)
        assert agent.messages() == before and len(agent.history()) == 3
        assert agent("Still there?").text == "ok"


@pytest.mark.parametrize(
    ("reduce", "fault"),
    [(lambda w: w.messages[:1], "task"), (lambda w: None, "not valid"), (lambda w: 1 / 0, "Zero")],
)
def test_a_bad_manager_fails_the_run_and_leaves_the_window(reduce, fault):
    manager = type("Manager", (), {"reduce_context": staticmethod(reduce)})
    model = ScriptedModel(["ok", ContextWindowOverflowError()])
    with Agent(model, config=AgentConfig(conversation_manager=manager())) as agent:
        agent("One")
        with pytest.raises(EventLoopError, match=fault):
            agent("Two")
        assert agent.messages() == agent.history()


def pair(n):
    use = ToolUse("calculator", {}, f"c{n}")
    return [Message("assistant", [use]), Message("user", [ToolResult(use.id, str(n))])]


def test_the_host_trims_and_replaces_without_loss():
    whole = [Message("user", "Task"), *pair(1), *pair(2), Message("assistant", "Done")]
    assert trim_history(whole, 2) == [whole[0], *whole[3:]]
    assert trim_history(whole, 0) == whole[:1] and trim_history(whole, 99) == whole
    with Agent(model := ScriptedModel(["ok"])) as agent:
        agent.replace_messages("default", whole)
        agent.replace_messages("default", trim_history(agent.messages(), 1))
        for orphaned in (whole[:2], whole[2:], [whole[0], whole[1], whole[4]]):
            with pytest.raises(RefusedError, match="result"):
                agent.replace_messages("default", orphaned)
        added = agent("More").messages
        assert agent.history() == [*whole, *added]
    assert model.requests[0].messages == (whole[0], whole[-1], added[0])


def test_the_newest_call_is_never_dropped_so_it_is_not_made_again():
    sent = []

    def script(request):
        if len(request.messages) > 1:
            return ContextWindowOverflowError()
        return ToolUse("send", {"body": ["x" * 5000]})

    with Agent(ScriptedModel(script), tools=[tool(lambda body: sent.append(1), name="send")]) as a:
        with pytest.raises(ContextWindowOverflowError):
            a("Send it")
        assert sent == [1]


def test_steering_does_not_push_out_a_result_that_the_model_has_not_seen():
    def read():
        agent.supervisor.tell(Prompt("Be brief", if_busy="steer"))
        agent.messages()
        return "x" * 30_000

    with Agent(model := ScriptedModel([ToolUse("read"), "ok"], 2048), tools=[read]) as agent:
        agent("Read it")
    asked, _, answered, steered = model.requests[1].messages
    assert (asked.text, steered.text) == ("Read it", "Be brief")
    assert "left out" in answered.tool_results[0].content


def read_pages(count, **options):
    """The window after the first cut, in a conversation that reads a page for each prompt."""

    def script(request):
        return "Read." if request.messages[-1].tool_results else ToolUse("read")

    with Agent(
        ScriptedModel(script, 4000), tools=[tool(lambda: "x" * 1500, name="read")], **options
    ) as agent:
        for number in range(count):
            if any(isinstance(e, events.ContextReduced) for e in [*agent.stream(f"Page {number}")]):
                return agent.messages(), agent.history()
    raise AssertionError("the window was never cut")


def test_a_cut_masks_old_results_before_it_drops_turns():
    window, history = read_pages(20)
    assert [m.text for m in window] == [m.text for m in history] and len(window) > 20
    assert ["left out" in r.content for r in results(window)] == [True] * 6 + [False]
    assert {result.content for result in results(history)} == {"x" * 1500}


@pytest.mark.parametrize("manager", [None, SlidingWindowConversationManager()])
def test_masking_leaves_no_part_of_a_secret_for_a_hook_to_miss(manager):
    seen = set()

    @hook(hooks.BeforeModelCallEvent)
    def redact(event):
        seen.update(result.content for result in results(event.messages))

    read_pages(20, hooks=[redact], config=AgentConfig(conversation_manager=manager))
    assert seen == {"x" * 1500}


def test_a_manager_that_does_not_mask_drops_turns():
    manager = SlidingWindowConversationManager(mask_results=False)
    window, history = read_pages(20, config=AgentConfig(conversation_manager=manager))
    assert window == history[-len(window) :] and len(window) < 10
