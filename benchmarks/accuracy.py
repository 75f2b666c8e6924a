"""Single replies on the leaderboard's cases: through us, and with the model card's prompt."""

import argparse
import asyncio
import json
import re
import urllib.request
from functools import cache
from pathlib import Path

from huggingface_hub import hf_hub_download

from benchmarks import bfcl, peer
from loopl_actors.models.local.model import LocalModel
from loopl_actors.protocol.content import Message
from loopl_actors.protocol.model import ModelRequest
from loopl_actors.protocol.stream import ContentBlockDelta, ContentBlockStart, MessageStop
from model_worker.llama import Vocabulary

SMOLLM2 = "HuggingFaceTB/SmolLM2-1.7B-Instruct"
PER_SET = 17
# Where the right reply is no call, its start is enough. A call that is cut off still counts.
MAX_TOKENS = {True: 512, False: 32}


def report(options: argparse.Namespace) -> str:
    cases = bfcl.cases(options.split, max(1, round(PER_SET * options.scale)))
    sides = dict.fromkeys(SIDES[side] for side in options.sides)
    replies = {label: side(options.gguf, cases, options.threads) for label, side in sides}
    (options.out / "accuracy.json").write_text(json.dumps(replies))
    return table(cases, replies)


def table(cases, replies):
    """`replies` has, for each side and case, the calls made. Cut-off arguments are `None`."""
    rows = [["", *bfcl.SETS, "right", "calls that break their schema"]]
    rows.append(["---"] * len(rows[0]))
    for label, made in replies.items():
        right = [case for case in cases if bfcl.is_right(case, made[case.id])]
        by_set = [sum(case.set == name for case in right) for name in bfcl.SETS]
        whole = [(case, *call) for case in cases for call in made[case.id] if call[1] is not None]
        broken = sum(bfcl.breaks_schema(*call) for call in whole)
        rows.append([label, *by_set, f"{len(right)} of {len(cases)}", f"{broken} of {len(whole)}"])
    return "\n".join(f"| {' | '.join(map(str, row))} |" for row in rows)


def through_us(gguf, cases, threads):
    replies = {}
    for wants_call, cap in MAX_TOKENS.items():
        group = [case for case in cases if bool(case.answer) == wants_call]
        with LocalModel(gguf, temperature=0, max_tokens=cap, threads=threads) as model:
            replies |= {case.id: asyncio.run(ask_us(model, case)) for case in group}
    return replies


async def ask_us(model, case):
    blocks, cut = [], False
    messages = (Message("user", case.question),)
    request = ModelRequest(case.id, messages, system_prompt=case.system_prompt, tools=case.tools)
    async for event in model.stream(request):
        if isinstance(event, ContentBlockStart):
            blocks.append((event, []))
        elif isinstance(event, ContentBlockDelta):
            blocks[-1][1].append(event.delta)
        elif isinstance(event, MessageStop):
            cut = event.stop_reason == "max_tokens"
    calls = ((start.name, "".join(parts)) for start, parts in blocks if start.kind == "tool_use")
    return [(name, None if cut else parsed(text)) for name, text in calls]


def with_card_prompt(gguf, cases, threads):
    """As the model's card shows it: its prompt, no grammar, and a search for the tags."""
    smollm3 = Vocabulary.from_file(gguf).metadata["general.architecture"] == "smollm3"
    prompt = smollm3_card if smollm3 else smollm2_card

    def ask(case):
        text, cut = complete(server, case, *prompt(case))
        calls = []
        for body, closer in re.findall(r"<tool_call>(.*?)(</tool_call>|\Z)", text, re.DOTALL):
            if cut and not closer:
                return [("", None)]
            try:
                found = json.loads(body)
                found = found if isinstance(found, list) else [found]
                calls += [(call["name"], call["arguments"]) for call in found]
            except (ValueError, KeyError, TypeError):
                calls.append(("", body))
        return calls

    flags = f"--parallel 1 --ctx-size 4096 --threads {threads} --flash-attn off --cache-ram 0"
    with peer.launch(gguf, [*flags.split(), "--reasoning", "off"]) as server:
        server.wait_until_ready()
        return {case.id: ask(case) for case in cases}


SIDES = {"ours": ("loopl-actors", through_us)} | dict.fromkeys(
    ("default", "tuned"), ("llama-server, the model card's prompt", with_card_prompt)
)


def smollm2_card(case):
    """The system prompt, and the variables for the model's template."""
    system = smollm2_prompt().replace("{{ tools }}", json.dumps(listed(case)))
    return f"{system}\n\n{case.system_prompt}".strip(), {}


@cache
def smollm2_prompt():
    card = Path(hf_hub_download(SMOLLM2, "README.md")).read_text(encoding="utf-8")
    return re.search(r'system_prompt = Template\("""(.*?)"""', card, re.DOTALL)[1]


def smollm3_card(case):
    """Its template prints each tool with Python's `str`, which llama-server's Jinja lacks."""
    return case.system_prompt, {"xml_tools": [str(tool["function"]) for tool in listed(case)]}


def complete(server, case, system, variables):
    """The server's text, and whether it was cut off."""
    said = {"system": system, "user": case.question}
    body = {
        "messages": [{"role": role, "content": text} for role, text in said.items() if text],
        "chat_template_kwargs": variables,
        "temperature": 0,
        "max_tokens": MAX_TOKENS[bool(case.answer)],
    }
    request = urllib.request.Request(
        f"{server.url}/v1/chat/completions",
        json.dumps(body).encode(),
        {"Content-Type": "application/json"},
    )
    with peer.DIRECT.open(request, timeout=600) as response:
        choice = json.load(response)["choices"][0]
    return choice["message"]["content"], choice["finish_reason"] == "length"


def listed(case):
    return [
        {
            "type": "function",
            "function": {
                "name": t.name,
                "description": t.description,
                "parameters": t.input_schema,
            },
        }
        for t in case.tools
    ]


def parsed(text):
    try:
        return json.loads(text)
    except ValueError:
        return text
