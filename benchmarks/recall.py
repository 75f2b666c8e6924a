"""Whether a real model finds what is outside its window, with `recall` and `memory` and without.

The tasks are model-labelled. `--split tune` has other facts than those that are reported.
"""

import json
import random
import shutil
import tempfile
from pathlib import Path
from typing import NamedTuple

from benchmarks.report import table
from loopl_actors import (
    Agent,
    AgentConfig,
    Budget,
    Limits,
    LocalModel,
    MaxTokensReachedError,
    ToolUse,
    memory,
    recall,
)
from loopl_actors.testing import ScriptedModel

TRIES, TURNS, RESULT_CHARS, CONTEXT = 20, 100, 1_000_000, 4096
SYSTEM_PROMPT = "Answer in one short sentence."
CONFIG = AgentConfig(budget=Budget(max_iterations=2), limits=Limits(max_result_chars=600))


class Fact(NamedTuple):
    told: str
    question: str
    answer: str


def facts(text):
    return [Fact(*line.split(" | ")) for line in text.strip().splitlines()]


FACTS = {
    "tune": facts("""
My bicycle lock opens with 7093. | How do I open my bicycle lock? | 7093
Our cleaner is called Marisol. | What's the name of our cleaner? | Marisol
I get migraines from red wine. | Which drink gives me a migraine? | wine
The piano tuner comes on 9 October. | When is the piano being tuned? | October
I was born in Tromsø. | Where was I born? | Tromsø
"""),
    "report": facts("""
The gate code at the warehouse is 4821. | What code opens the warehouse gate? | 4821
My dentist is Dr Okonkwo. | Who is my dentist? | Okonkwo
I parked the van in bay 317 at the airport. | Where did I leave the van? | 317
My daughter is allergic to sesame. | What allergy does my daughter have? | sesame
Our staging server is named heron. | What do we call the staging server? | heron
The boiler was last serviced in February 2019. | When did the boiler get its last service? | 2019
My sister lives in Valparaiso. | In which city does my sister live? | Valpara
The spare key is under the blue watering can. | Where is the spare key hidden? | watering
We agreed on a budget of 735 euros for the party. | How much can we spend on the party? | 735
My locker at the gym is number 268. | Which gym locker is mine? | 268
The cat's name is Biscotti. | What is my cat called? | Biscotti
I take the 06:52 train on Mondays. | What time is my Monday train? | 6:52
Our accountant prefers to be contacted by fax. | How should I contact the accountant? | fax
The guest wifi password is lantern-42. | What password do guests need for the wifi? | lantern
I am learning to play the bassoon. | Which instrument am I learning? | bassoon
The insurance policy number is HX-59014. | What's the number of my insurance policy? | 59014
We painted the nursery in a shade of lilac. | What colour did we paint the nursery? | lilac
My manager, Ingrid, is away until Friday. | Who is my manager? | Ingrid
The supplier in Porto gives us a 17 percent discount. | What discount do we get in Porto? | 17
I drive a Skoda. | What make is my car? | Skoda
"""),
}
# Small talk that shares words with the questions, so that a search has something to get wrong.
THINGS = """warehouse dentist van airport server boiler party gym cat train accountant wifi
insurance nursery manager supplier car key password budget bicycle piano wine cleaner city"""
SMALL_TALK = [
    ("Give me a general tip about choosing a {}.", "Compare a few before you settle on one."),
    ("What is a good word that goes with {}?", "The word reliable goes well with it."),
    ("I read an article about a famous {} today.", "That sounds like an interesting read."),
    ("How would you explain a {} to a child?", "I would start with an everyday example."),
]
CITIES = ["Oslo", "Lyon", "Graz", "Turin", "Cork", "Gdansk", "Bilbao", "Ghent", "Malmo", "Brno"]
CARRIERS = ["Albatross", "Bluebell", "Cormorant", "Dunlin", "Egret", "Fulmar", "Gannet", "Hobby"]


def old_turns(store, split, count):
    """Each fact is told in a turn of its own, and `TURNS` more follow the last."""
    talk = [(asked.format(thing), said) for thing in THINGS.split() for asked, said in SMALL_TALK]
    turns = [(fact.told, "Noted.") for fact in FACTS[split]] + random.Random(0).sample(talk, TURNS)
    with Agent(ScriptedModel([said for _, said in turns], CONTEXT), store=store) as agent:
        for asked, _ in turns:
            agent(asked)
        agent.replace_messages("default", agent.messages()[-6:])
    return FACTS[split][:count], []


def parcels(split):
    rng = random.Random(split)
    numbers = rng.sample(range(100_000, 1_000_000), RESULT_CHARS // 50)
    return [
        (n, rng.choice(CITIES), rng.choice(CARRIERS), rng.randrange(100, 1000)) for n in numbers
    ]


def large_result(store, split, count):
    """A tool has returned a table of parcels, and the questions are about rows of its middle."""
    rows = parcels(split)

    def list_parcels():
        """List all parcels."""
        lines = ("parcel {} to {} by {}, weight {} g, delivered".format(*row) for row in rows)
        return "\n".join(lines)[:RESULT_CHARS]

    model = ScriptedModel([ToolUse("list_parcels"), "I have the list."], CONTEXT)
    with Agent(model, tools=[list_parcels], store=store, config=CONFIG) as agent:
        agent("Fetch the list of parcels.")
    asked = random.Random(split).sample(rows[len(rows) // 4 : len(rows) * 2 // 3], count)
    wanted = [Fact("", f"How heavy was parcel {row[0]}?", str(row[3])) for row in asked]
    return wanted, [list_parcels]


def other_conversation(store, split, count):
    return FACTS[split][:count], []


KINDS = {
    f"A fact from over {TURNS} turns ago": (old_turns, [recall]),
    "A line in the middle of a 1 MB result": (large_result, [recall]),
    "A note from another conversation": (other_conversation, memory("user")),
}


def ask(agent, text, conversation, **options):
    try:
        return agent(text, conversation=conversation, **options)
    except MaxTokensReachedError as error:
        return error.result


def tries(model, prepare, tools, options):
    """Every try starts from a copy of one store, so no try learns from another."""
    with tempfile.TemporaryDirectory() as folder:
        store, prepared = Path(folder, "agent.db"), Path(folder, "prepared.db")
        wanted, own = prepare(store, options.split, max(round(TRIES * options.scale), 1))
        setup = {
            "tools": [*own, *tools],
            "system_prompt": SYSTEM_PROMPT,
            "store": store,
            "config": CONFIG,
        }
        # The model itself has to keep each note. Without tools there is nowhere to keep it.
        with Agent(model, **setup) as agent:
            for fact in wanted if prepare is other_conversation and tools else ():
                told = f"Remember this: {fact.told}"
                yield fact, "told", ask(agent, told, "earlier", budget=Budget(max_iterations=1))
                agent.replace_messages("earlier", [])
        shutil.copy(store, prepared)
        for fact in wanted:
            shutil.copy(prepared, store)
            with Agent(model, **setup) as agent:
                yield fact, "asked", ask(agent, fact.question, "default")


def report(options):
    settings = {"threads": options.threads, "context_length": CONTEXT, "temperature": 0}
    settings |= {"max_tokens": 48, "state_bytes": 0, **dict(options.option)}
    rows = []
    with (
        LocalModel(options.gguf, **settings) as model,
        (options.out / f"recall-{options.split}.jsonl").open("w", buffering=1) as answers,
    ):
        for name, (prepare, tools) in KINDS.items():
            row = [name]
            for given in (tools, []):
                right = []
                for fact, step, result in tries(model, prepare, given, options):
                    calls = [use.name for message in result.messages for use in message.tool_uses]
                    offers = [message.text for message in result.messages if message.is_offer]
                    found = fact.answer.lower() in result.text.lower()
                    right += [found] if step == "asked" else []
                    line = [
                        name,
                        bool(given),
                        step,
                        fact.question,
                        found,
                        calls,
                        result.text,
                        offers,
                    ]
                    print(json.dumps(line), file=answers)
                row.append(f"{sum(right)} of {len(right)}")
            rows.append(row)
    return table(["Found", "With the tools", "Without"], rows)
