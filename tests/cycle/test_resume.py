"""A run that is resumed in the middle of its calls, under a hook that adds to every prompt."""

from msgspec.structs import replace

from loopl_actors import Message, Tool, ToolUse, hooks
from loopl_actors.cycle import effects, inputs
from loopl_actors.cycle.agent_spec import AgentSpec
from loopl_actors.cycle.state import restore
from loopl_actors.cycle.step import step
from loopl_actors.protocol.content import history_fault
from loopl_actors.protocol.records import Call, Progress, QueuedRun, RunSpec, Snapshot, Stage

TASK, NOTE, USE = Message("user", "Go"), Message("user", "It is Monday."), ToolUse("act")


def resumed(window, calls):
    run = QueuedRun(RunSpec("r", "Go"), Progress(started=True))
    snapshot = Snapshot(1, window, (0,), queue=(run,), calls=calls, added=window)
    tools, hooked = {"act": Tool("act", "", {}, print)}, {hooks.BeforeInvocationEvent: (print,)}
    agent = AgentSpec(tools=tools, hooks=hooked)
    conversation, (*_, job) = step(restore("c", agent, snapshot, "n"), inputs.Wake(), 0)
    done = inputs.HooksDone(job.job, replace(job.event, messages=[NOTE]))
    conversation, (*_, job) = step(conversation, done, 1)
    assert isinstance(job, effects.CallModel)
    return conversation


def test_a_hooks_message_never_comes_between_a_call_and_its_result():
    conversation = resumed((TASK, Message("assistant", [USE])), {0: Call(USE, Stage.RUNNING)})
    assert history_fault(conversation.window) is None
    assert "may or may not have run" in conversation.window[-1].tool_results[0].content


def test_a_hooks_message_leaves_the_prompt_pinned():
    conversation = resumed((TASK,), {})
    assert [conversation.window[index] for index in conversation.pinned] == [TASK, NOTE]
