"""Real servers: each sees a long task through, and is then killed in the middle of a reply.

`ollama` must be on the PATH. Each server is started here, on a loopback port of its own.
"""

import contextlib
import itertools
import os
import shutil
import signal
import subprocess
from pathlib import Path

import pytest

from benchmarks import peer
from loopl_actors import (
    Agent,
    AnthropicModel,
    ContextWindowOverflowError,
    FallbackModel,
    LocalModel,
    OllamaModel,
    OpenAIModel,
    events,
    hook,
    hooks,
    tool,
)
from tests.soak.kit import ROOT, Figure, until

SMOL = "HuggingFaceTB/SmolLM2-1.7B-Instruct"
CONTEXT, MAX_TOKENS = 512, 80
# So small a model needs an example, and guesses at later calls if the task hints at any.
SYSTEM = """When a page names another, you call read_page again, like this:
read_page returned: Rain fell. Next, call read_page with the page "oak".
<tool_call>[{"name": "read_page", "arguments": {"page": "oak"}}]</tool_call>"""
TASK = 'Read the page "start".'
FILLER = "The harbour was calm that morning, and the boats lay in a row along the old stone pier."
CHAIN = ["start", "maple", "tiger", "violet", "copper"]
PAGES = {
    name: f'{FILLER} Next, call read_page with the page "{following}".'
    for name, following in itertools.pairwise(CHAIN)
} | {CHAIN[-1]: "The end.", "harbour": "The sea was calm. The end."}


def check(folder, threads=None, servers=("llama-server", "Ollama")):
    assert shutil.which("ollama") or "Ollama" not in servers, "install Ollama, and try again"
    os.environ["no_proxy"] = "127.0.0.1"
    local = LocalModel(SMOL, context_length=2 * CONTEXT, temperature=0, threads=threads)
    start, figures = {"llama-server": llama_server, "Ollama": ollama}, []
    for server in servers:
        with start[server](folder, local.pull(), threads) as (models, kill):
            for name, model in models.items():
                figures += outgrow_the_context(f"{server}, {name}", model)
            figures += fall_back(server, model, kill, local)
    return figures


@contextlib.contextmanager
def llama_server(folder, gguf, threads):
    whole = (ROOT / "model_worker/dialects/smollm2.jinja").read_text()
    opening = Path(__file__).with_name("smollm2_opening.jinja").read_text()
    template = folder / "smollm2.jinja"
    template.write_text(opening + whole[whole.index("{%- set state") :])
    flags = ["--chat-template-file", template, "--offline"]
    flags += ["--ctx-size", str(CONTEXT), "--parallel", "1"]
    with peer.launch(gguf, [*flags, "--threads", str(threads or -1)]) as server:
        server.wait_until_ready()
        options = {"base_url": f"{server.url}/v1", "temperature": 0, "max_tokens": MAX_TOKENS}
        models = {
            "Responses": OpenAIModel("smol", api="responses", **options),
            "Messages": AnthropicModel("smol", **options),
            "Chat Completions": OpenAIModel("smol", **options),
        }
        yield models, server.process.kill


@contextlib.contextmanager
def ollama(folder, gguf, threads):
    host = f"127.0.0.1:{peer.free_port()}"
    own = {"OLLAMA_HOST": host, "OLLAMA_MODELS": str(folder / "models"), "OLLAMA_NO_CLOUD": "1"}
    quiet = {"env": os.environ | own | {"HOME": str(folder)}, "stdout": subprocess.DEVNULL}
    quiet["stderr"] = subprocess.DEVNULL
    template = Path(__file__).with_name("smollm2.gotmpl").read_text()
    # Without these the model invents its call's result, and is punished for calling again.
    settings = "PARAMETER stop </tool_call>\nPARAMETER repeat_penalty 1\n"
    (folder / "Modelfile").write_text(f'FROM {gguf}\nTEMPLATE """{template}"""\n{settings}')

    def kill():
        """The group includes the process that runs the model."""
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(server.pid, signal.SIGKILL)

    with subprocess.Popen(["ollama", "serve"], start_new_session=True, **quiet) as server:
        try:
            until(lambda: subprocess.call(["ollama", "list"], **quiet) == 0)
            subprocess.check_call(["ollama", "create", "smol", "-f", folder / "Modelfile"], **quiet)
            options = {"temperature": 0, "max_tokens": MAX_TOKENS}
            options["params"] = {"options": {"num_thread": threads}}
            model = OllamaModel("smol", base_url=host, context_length=CONTEXT, **options)
            yield {"its own API": model}, kill
        finally:
            kill()


def reader(read):
    @tool
    def read_page(page: str) -> str:
        """Read a page."""
        read.append(page)
        return PAGES[page]

    return read_page


def outgrow_the_context(name, model):
    """Each call needs the result of the one before, and together they do not fit."""
    read, first_messages = [], set()
    watch = hook(hooks.BeforeModelCallEvent)(lambda e: first_messages.add(e.messages[0].text))
    with Agent(model, tools=[reader(read)], system_prompt=SYSTEM, hooks=[watch]) as agent:
        seen = list(agent.stream(TASK))
        assert (read, seen[-1].result.outcome) == (CHAIN, "answered"), (name, read)
        assert first_messages == {TASK} and model.context_length == CONTEXT
        # A server that dropped text instead of refusing it could have dropped the task.
        with pytest.raises(ContextWindowOverflowError):
            agent("word " * CONTEXT, conversation="too long")
    cuts = sum(isinstance(event, events.ContextReduced) for event in seen)
    assert cuts, "the conversation did not outgrow the context"
    most = max(e.usage.input_tokens for e in seen if isinstance(e, events.ModelResponded))
    return [
        Figure(f"{name}: dependent calls", len(read)),
        Figure(f"{name}: cuts of the window", cuts),
        Figure(f"{name}: tokens of the longest request", most, CONTEXT),
    ]


def fall_back(name, model, kill, local):
    read, kinds, shown = [], [], ""
    with Agent(FallbackModel(model, local), tools=[reader(read)], system_prompt=SYSTEM) as agent:
        for event in agent.stream('Read the page "harbour".'):
            kinds.append(type(event))
            if isinstance(event, events.Text) and read:
                kill()
                shown += event.delta
            elif isinstance(event, events.Discarded):
                shown = ""
    assert read == ["harbour"] and event.result.outcome == "answered", (name, read)
    assert kinds[kinds.index(events.ModelFallback) - 1] is events.Discarded
    assert shown == event.result.text and events.Throttle not in kinds
    return [Figure(f"{name}, killed in a reply: runs of the tool", len(read), 2)]
