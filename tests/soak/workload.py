"""A job with every kind of step, whose tools log their side effects outside the process.

The model is a function of the window alone. Had the store lost a call that ran, the model would
ask for it again, and the log would show it twice.
"""

import time
from collections import Counter

from loopl_actors import ToolUse, sub_agent, tool
from loopl_actors.protocol.content import history_fault
from tests.soak import meddling

EFFECTS = ("quick", "slow", "child", "approved")


def script(request):
    *_, job = (m.text for m in request.messages if m.role == "user" and m.text)
    last = request.messages[-2].tool_uses[0].name if request.messages[-1].tool_results else None
    if request.system_prompt == "child":
        return "done" if last else ToolUse("act", {"key": f"{job}:child"})
    return {
        None: [ToolUse("act", {"key": f"{job}:{key}"}) for key in ("quick", "slow")],
        "act": ToolUse("helper", {"task": job}),
        "helper": ToolUse("gated", {"key": f"{job}:approved"}),
        "gated": f"finished {job}",
    }[last]


def tools(log):
    def act(key: str) -> str:
        """Do something that cannot be undone."""
        with open(log, "a") as file:
            file.write(f"{key}\n")
        if key.endswith("quick"):
            meddling.read_files(log.parent)
        if key.endswith("slow"):
            time.sleep(0.005)  # Time in which to die with the work done and its result unrecorded.
        return key

    helper = sub_agent("helper", "Hand a job on.", system_prompt="child", tools=[act])
    return [act, helper, tool(name="gated", needs_approval=True)(act)]


def effects(log):
    return Counter(log.read_text().split() if log.exists() else ())


def audit(agent, log):
    """Assert that no tool ran twice, and that the histories tell the truth about what did run.

    Returns how many calls were reported as uncertain.
    """
    done, uncertain, known = effects(log), 0, set()
    assert not [key for key, times in done.items() if times > 1], "a tool ran twice"
    for info in agent.conversations():
        history = agent.history(info.conversation)
        assert not info.unfinished_runs and history_fault(history) is None, info
        keys = {use.id: use.input.get("key") for message in history for use in message.tool_uses}
        for result in (result for message in history for result in message.tool_results):
            key = keys[result.tool_use_id]
            if "may or may not have run" in result.content:
                uncertain += 1
            elif key:
                assert done[key] == (result.status == "success"), (key, result)
            known.add(key)
    assert known >= set(done), "a tool ran that no history knows of"
    return uncertain
