"""The model's process is killed under load. Every prompt still gets one terminal event."""

import os
import random
import resource
import signal
import statistics
import time

from loopl_actors import Agent, AgentConfig, LocalModel, Retry
from tests.soak.kit import Figure, descriptors, running, until
from tests.soak.load import Load

TINY = "HuggingFaceTB/SmolLM2-135M-Instruct"


def check(folder, kills=200):
    # The workers inherit this, so that a segfault writes no core file.
    resource.setrlimit(resource.RLIMIT_CORE, (0, resource.getrlimit(resource.RLIMIT_CORE)[1]))
    chance, model = random.Random(3), LocalModel(TINY, context_length=512, max_tokens=8)
    config = AgentConfig(retry=Retry(initial_delay=0.01))
    before, killed, recoveries = descriptors(), [None], []
    with Agent(model, store=folder / "agent.db", config=config) as agent:
        load = Load(agent, conversations=4)
        for number in range(kills):
            died = time.monotonic()
            pid = until(lambda: (pid := model.pid) != killed[-1] and pid)
            if number % 3 == 2:
                time.sleep(chance.uniform(0, 0.5))  # Mostly while it starts, loads or prefills.
            else:
                load.wait_for_text(1)
                recoveries.append(time.monotonic() - died)
                load.wait_for_text(chance.randrange(24))
            os.kill(pid, chance.choice([signal.SIGKILL, signal.SIGSEGV, signal.SIGTERM]))
            killed.append(pid)
        load.finish()
        assert not any(agent.status().restarts.values())
        killed.append(model.pid)
    reasons = load.account()
    # A reply is whole, or is cut at `max_tokens`, or is empty twice.
    assert set(reasons) <= {None, "output_limit", "no_answer"}, reasons
    assert not any(map(running, killed[1:])) and descriptors() <= before
    return [
        Figure("kills by SIGKILL, SIGSEGV or SIGTERM", kills),
        Figure("prompts, each with one final result", reasons.total()),
        Figure("sent again, when six deaths in a row had suspended them", load.outages),
        Figure("median seconds from a death to new text", statistics.median(recoveries)),
    ]
