"""An always-on assistant. Talk to it from another shell, with `loopl send`.

It keeps notes for each user, greets each in the morning, shops through an MCP server, and runs a
backup that reports back when it is done. All that it knows is in FOLDER, so it can be killed.
"""

import argparse
import os
import signal
import subprocess
import sys
from pathlib import Path

from loopl_actors import (
    Agent,
    AgentConfig,
    Deferred,
    FallbackModel,
    LocalModel,
    MCPTools,
    OpenAIModel,
    ToolContext,
    events,
    memory,
    printable,
    tool,
)

SYSTEM = """You are a household's assistant. Use your tools, and answer in a sentence or two.
The shopping list is not in your notes: call read_shopping_list to see it."""
MORNING = "Good morning. Look at the shopping list, and tell me what is on it."
SHOP = {"command": sys.executable, "args": [str(Path(__file__).resolve().with_name("shop_mcp.py"))]}
LOOPL = Path(sys.executable).with_name("loopl")
# The job outlives this process and its output, and waits for the next one if it has to.
JOB = """exec >>jobs.log 2>&1
{ sh -c "$1" 2>&1; echo "Exit status $?"; } | "$2" deliver "$3" - --retry 86400"""

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("folder", type=Path)
parser.add_argument("--user", action="append", default=[], help="whom to greet; repeatable")
parser.add_argument("--morning", default="0 7 * * *", help="when to greet them, as for cron")
parser.add_argument("--backup", default="tar czvf backup.tgz shop.db", help="a shell command")
parser.add_argument("--server", nargs=2, metavar=("URL", "NAME"), help="a model to ask first")
parser.add_argument("--model", help="the local model: a .gguf file or org/repo")
args = parser.parse_args()
store = (args.folder / "agent.db").resolve()


@tool
def back_up(ctx: ToolContext) -> Deferred:
    """Back up the household's files. It takes a while."""
    subprocess.Popen(
        ["sh", "-c", JOB, "job", args.backup, LOOPL, ctx.tool_use_id],
        cwd=args.folder,
        env=os.environ | {"LOOPL_STORE": str(store)},
        stdin=subprocess.DEVNULL,
        start_new_session=True,
    )
    return Deferred(timeout=86400)


class Announcer:
    """Prints each ending and each request for approval. Yours might send a message instead."""

    def tell(self, event: events.Event) -> None:
        if isinstance(event, events.Terminal):
            words = str(event.result)
        elif isinstance(event, events.ApprovalNeeded):
            words = f"{event.tool_use.name} waits for: loopl approve {event.approval_id}"
        else:
            return
        print(printable(f"{event.conversation}: {words}"), flush=True)


def greet_each_morning(agent: Agent) -> None:
    for old in agent.schedules():
        if old.schedule_id not in args.user:
            agent.unschedule(old.schedule_id)
    for user in args.user:
        whose = {"schedule_id": user, "conversation": user, "context": {"user": user}}
        agent.schedule(MORNING, cron=args.morning, **whose)


args.folder.mkdir(parents=True, exist_ok=True)
model = local = LocalModel(args.model)
if args.server:
    url, name = args.server
    server = OpenAIModel(name, base_url=url, api_key=os.environ.get("LOOPL_API_KEY"))
    model = FallbackModel(server, local)
servers = {"mcpServers": {"shop": SHOP | {"cwd": str(args.folder)}}}
notes = memory(scope=lambda context: context["user"])

with MCPTools(servers, needs_approval=["place_order"]) as shop:
    tools, config = [*notes, *shop, back_up], AgentConfig.guarded()
    with Agent(model, tools=tools, system_prompt=SYSTEM, store=store, config=config) as agent:
        for number in (signal.SIGTERM, signal.SIGINT):
            signal.signal(number, signal.default_int_handler)
        try:
            agent.subscribe(Announcer())
            greet_each_morning(agent)
            agent.resume(wait=False)
            print(f"Ready. In another shell: export LOOPL_STORE={store}", flush=True)
            agent.wait()
            sys.exit("The agent has failed. Nothing is lost: start it again.")
        except KeyboardInterrupt:
            agent.shutdown(drain=10)
