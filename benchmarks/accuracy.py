"""SmolLM2-1.7B's tool calls: through us, through llama-server, and with its card's prompt."""

import asyncio
import json
import re
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from importlib.resources import files
from pathlib import Path

from huggingface_hub import hf_hub_download

from benchmarks import bfcl, peer
from loopl_actors.models.local import LocalModel
from loopl_actors.protocol.content import Message
from loopl_actors.protocol.model import ModelRequest
from loopl_actors.protocol.stream import ContentBlockDelta, ContentBlockStart, MessageStop

MODEL = "HuggingFaceTB/SmolLM2-1.7B-Instruct"
TEMPLATE = files("model_worker.dialects") / "smollm2.jinja"
PER_SET = 20
AT_ONCE = 4
# Where the right reply is no call, its start is enough. A call that is cut off still counts.
MAX_TOKENS = {True: 512, False: 32}


def report(gguf: Path, scale: float) -> str:
    cases = bfcl.cases("report", max(1, round(PER_SET * scale)))
    return table(cases, {label: side(gguf, cases) for label, side in SIDES.items()})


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


def through_us(gguf, cases):
    replies = {}
    for wants_call, cap in MAX_TOKENS.items():
        group = [case for case in cases if bool(case.answer) == wants_call]
        with LocalModel(gguf, temperature=0, max_tokens=cap) as model:
            replies |= at_once(lambda case, model=model: asyncio.run(ask_us(model, case)), group)
    return replies


async def ask_us(model, case):
    blocks, cut = [], False
    request = ModelRequest(case.id, (Message("user", case.question),), tools=case.tools)
    async for event in model.stream(request):
        if isinstance(event, ContentBlockStart):
            blocks.append((event, []))
        elif isinstance(event, ContentBlockDelta):
            blocks[-1][1].append(event.delta)
        elif isinstance(event, MessageStop):
            cut = event.stop_reason == "max_tokens"
    calls = ((start.name, "".join(parts)) for start, parts in blocks if start.kind == "tool_use")
    return [(name, None if cut else parsed(text)) for name, text in calls]


def through_peer(gguf, cases):
    def ask(case):
        fields = {"tools": listed(case), "parallel_tool_calls": True}
        message, cut = complete(server, case, [], fields)
        calls = [call["function"] for call in message.get("tool_calls") or []]
        return [(call["name"], None if cut else parsed(call["arguments"])) for call in calls]

    with serving(gguf, "--chat-template-file", str(TEMPLATE)) as server:
        return at_once(ask, cases)


def with_card_prompt(gguf, cases):
    """As the model's card shows it: its system prompt, no grammar, and a search for the tags."""
    card = Path(hf_hub_download(MODEL, "README.md")).read_text(encoding="utf-8")
    prompt = re.search(r'system_prompt = Template\("""(.*?)"""', card, re.DOTALL)[1]

    def ask(case):
        system = prompt.replace("{{ tools }}", json.dumps(listed(case)))
        message, _ = complete(server, case, [{"role": "system", "content": system}], {})
        found = re.search(r"<tool_call>(.*?)(</tool_call>|\Z)", message["content"], re.DOTALL)
        if not found:
            return []
        if not found[2]:
            return [("", None)]
        try:
            return [(call["name"], call["arguments"]) for call in json.loads(found[1])]
        except (ValueError, KeyError, TypeError):
            return [("", found[1])]

    with serving(gguf) as server:
        return at_once(ask, cases)


SIDES = {
    "loopl-actors": through_us,
    "llama-server, our prompt": through_peer,
    "llama-server, the card's prompt": with_card_prompt,
}


@contextmanager
def serving(gguf, *flags):
    slots = ["--parallel", str(AT_ONCE), "--ctx-size", str(2048 * AT_ONCE)]
    with peer.launch(gguf, [*slots, "--jinja", "--flash-attn", "off", *flags]) as server:
        server.wait_until_ready()
        yield server


def complete(server, case, messages, fields):
    """The server's message, and whether it was cut off."""
    body = {
        "messages": [*messages, {"role": "user", "content": case.question}],
        "temperature": 0,
        "max_tokens": MAX_TOKENS[bool(case.answer)],
        **fields,
    }
    request = urllib.request.Request(
        f"{server.url}/v1/chat/completions",
        json.dumps(body).encode(),
        {"Content-Type": "application/json"},
    )
    with peer.DIRECT.open(request, timeout=600) as response:
        choice = json.load(response)["choices"][0]
    return choice["message"], choice["finish_reason"] == "length"


def at_once(ask, cases):
    with ThreadPoolExecutor(AT_ONCE) as pool:
        return dict(zip((case.id for case in cases), pool.map(ask, cases), strict=True))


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
