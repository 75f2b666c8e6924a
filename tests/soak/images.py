"""A cycle costs as much after 200 images as after one, when the same number is sent."""

import time
import tracemalloc

from loopl_actors import Agent, Image, ToolUse
from loopl_actors.testing import ScriptedModel
from tests.soak.kit import Figure
from tests.support.pictures import noise, saved

IMAGES, CYCLES, ROUNDS = 200, 20, 15


def step(number: int) -> int:
    """Do a little."""
    return number


def script(request):
    done = sum(len(message.tool_results) for message in request.messages)
    working = request.messages[-1].tool_results or request.messages[-1].text == "Work."
    return ToolUse("step", {"number": done}) if working and done < CYCLES else "Done."


def cycle_ms(agent, name, window):
    """The processor's time, in all threads, with just this window."""
    agent.replace_messages(name, window)
    began = time.process_time()
    cycles = agent("Work.", conversation=name).metrics.cycle_count
    return (time.process_time() - began) * 1000 / cycles


def check(folder):
    with Agent(ScriptedModel(script), tools=[step], store=folder / "agent.db") as agent:
        agent("See.", images=[Image(saved(noise(0, (256, 256))))], conversation="one")
        window = agent.messages("one")
        tracemalloc.start()
        for seed in range(IMAGES):
            agent("See.", images=[Image(saved(noise(seed, (256, 256))))], conversation="many")
        held, _ = tracemalloc.get_traced_memory()
        tracemalloc.stop()
        rounds = [[cycle_ms(agent, n, window) for n in ("one", "many")] for _ in range(ROUNDS)]
    one, many = map(min, zip(*rounds, strict=True))
    return [
        Figure("ms a cycle, with one image of 200 kB stored and sent", one),
        Figure(f"ms a cycle, with {IMAGES} stored and one sent", many, one * 1.25),
        Figure(f"MB held after {IMAGES} images of 200 kB", held / 1e6, 1),
    ]
