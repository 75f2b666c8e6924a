"""Each child actor is killed under load. Every prompt is still answered, once."""

import random
import time

import pykka
from pykka.messages import ProxyCall

from loopl_actors import Agent, AgentConfig, Limits, hook
from loopl_actors.hooks import HookEvent
from loopl_actors.testing import ScriptedModel
from tests.soak import workload
from tests.soak.kit import Figure, until
from tests.soak.load import Load

CHILDREN = ("ModelActor", "StoreActor", "ToolPool", "HookBus")
# Raises in the handler of any actor.
FATAL = ProxyCall(("no_such_method",), (), {})


@hook(*HookEvent.__subclasses__())
def watch(event):
    """Gives the hook bus work at every step."""


def kill(agent, child, crash=True):
    """End a child by an exception in its handler or by `stop`, and wait for its successor."""
    deaths = agent.status().restarts[child]
    *_, ref = pykka.ActorRegistry.get_by_class_name(child)
    if crash:
        ref.tell(FATAL)
    else:
        ref.stop()
    until(lambda: agent.status().restarts[child] > deaths)


def check(folder, kills=200):
    chance, log = random.Random(2), folder / "effects"
    victims = [*CHILDREN] * kills
    chance.shuffle(victims)
    with Agent(
        ScriptedModel(workload.script),
        tools=workload.tools(log),
        hooks=[watch],
        store=folder / "agent.db",
        config=AgentConfig(limits=Limits(max_restarts=kills)),
    ) as agent:
        load = Load(agent, conversations=16)
        for child in victims:
            time.sleep(chance.uniform(0, 0.02))
            kill(agent, child, crash=chance.random() < 0.5)
        load.finish()
        assert agent.status().restarts == dict.fromkeys(CHILDREN, kills)
        assert workload.audit(agent, log) == 0
    reasons, done = load.account(), workload.effects(log).total()
    assert set(reasons) == {None}, reasons
    assert done == reasons.total() * len(workload.EFFECTS)
    return [
        Figure("kills of each of the four children", kills),
        Figure("prompts, each answered once", reasons.total()),
        Figure("side effects, each exactly once", done),
    ]
