"""Every function of the leaderboard's `multiple` set as a tool, in a context of 8,192 tokens.

Without `--model` it measures only the choice of tools. With one, it also scores the model's calls.
"""

import argparse
import statistics
import time

import msgspec

from benchmarks import bfcl
from loopl_actors import Agent, AgentConfig, Budget, LocalModel, LooplError, Tool, hook, hooks
from loopl_actors.actors.tool_pool import ToolRegistry
from loopl_actors.cycle.effects import ChooseTools
from loopl_actors.cycle.tool_search import finder
from loopl_actors.protocol.content import Message
from loopl_actors.protocol.found_tools import FIND_TOOLS
from loopl_actors.protocol.model import ModelRequest
from loopl_actors.protocol.records import RunSpec
from loopl_actors.testing import ScriptedModel, VirtualClock

CONTEXT, TIMED_TOOLS, MAX_TOKENS = 8192, 1000, 160


def as_tools(specs):
    return [Tool(s.name, s.description, s.input_schema, lambda **given: "done") for s in specs]


def catalog(*sets):
    """The sets' functions by name. Where rows define one differently, the first row counts."""
    cases = [case for name in sets for case in bfcl.read_set(name)]
    return {spec.name: spec for case in reversed(cases) for spec in case.tools}


def rows(split):
    cases = bfcl.read_set("multiple")
    return [case for case in cases if bfcl.number(case.id) % 4 == bfcl.SPLITS[split]]


def first_requests(specs):
    lines = [f"| {len(specs)} tools | needed tool shown | tools shown, mean | their bytes, mean |"]
    lines.append("|---|---|---|---|")
    for split in bfcl.SPLITS:
        cases = rows(split)
        model = ScriptedModel(["done"] * len(cases), CONTEXT)
        with Agent(model, tools=as_tools(specs.values())) as agent:
            for case in cases:
                agent(case.question, conversation=case.id)
        shown = [request.tools for request in model.requests]
        pairs = zip(cases, shown, strict=True)
        hits = sum(case.answer[0].keys() <= {t.name for t in tools} for case, tools in pairs)
        count = statistics.mean(map(len, shown))
        size = statistics.mean(len(msgspec.json.encode(tools)) for tools in shown)
        lines.append(f"| {split} rows | {hits} of {len(cases)} | {count:.1f} | {size:.0f} |")
    return "\n".join(lines)


def timing():
    """The CPU time of the job that chooses, for questions that it has not seen before."""
    specs = tuple(catalog("multiple", *bfcl.SETS).values())[:TIMED_TOOLS]
    registry, times = ToolRegistry((), AgentConfig(), VirtualClock(), None), []
    for case in (case for split in bfcl.SPLITS for case in rows(split)):
        request = ModelRequest(case.id, (Message("user", case.question),), tools=specs)
        order = ChooseTools("", RunSpec(""), request, finder(()).spec, set(), CONTEXT)
        began = time.process_time()
        registry.narrowed(order)
        times.append((time.process_time() - began) * 1000)
    return (
        f"Choosing among {len(specs):,} tools takes {statistics.median(times[1:]):.1f} ms of CPU "
        f"(median; the worst took {max(times[1:]):.1f}), and {times[0]:.0f} ms the first time."
    )


def ask(model, case, specs):
    """The first calls that are not searches, and the run's metrics."""
    calls = []

    @hook(hooks.AfterToolsEvent)
    def end(event):
        event.end_turn = bool(calls)

    @hook(hooks.BeforeToolsEvent)
    def note(event):
        uses = event.message.tool_uses
        calls.extend((use.name, use.input) for use in uses if use.name != FIND_TOOLS)

    config = AgentConfig(budget=Budget(max_iterations=2))
    with Agent(model, tools=as_tools(specs), hooks=[end, note], config=config) as agent:
        try:
            return calls, agent(case.question, conversation=case.id).metrics
        except LooplError as error:
            if not error.result or error.result.reason != "output_limit":
                raise
            return [], error.result.metrics


def accuracy(specs, options):
    cases = rows(options.split)
    cases = cases[: max(round(len(cases) * options.scale), 1)]
    lines = ["| tools | right | right tool | tokens read | written |", "|---|---|---|---|---|"]
    settings = {"context_length": CONTEXT, "max_tokens": MAX_TOKENS, "threads": options.threads}
    with LocalModel(options.model, temperature=0, **settings) as model:
        for label, others in ("the row's own", {}), (f"all {len(specs)}", specs):
            right = named = read = written = 0
            for case in cases:
                offered = others | {spec.name: spec for spec in case.tools}
                calls, metrics = ask(model, case, offered.values())
                right += bfcl.is_right(case, calls)
                named += [name for name, _ in calls] == [*case.answer[0]]
                read += metrics.input_tokens - metrics.cached_tokens
                written += metrics.output_tokens
            lines.append(f"| {label} | {right} of {len(cases)} | {named} | {read} | {written} |")
    return "\n".join(lines)


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks.many_tools", description=__doc__)
    parser.add_argument("--model", help="a name or a path, as for LocalModel")
    parser.add_argument("--scale", type=float, default=1.0, help="the share of the 50 rows to ask")
    parser.add_argument("--split", choices=bfcl.SPLITS, default="report", help="which rows to ask")
    parser.add_argument("--threads", type=int)
    options, specs = parser.parse_args(), catalog("multiple")
    print(first_requests(specs), timing(), sep="\n\n", flush=True)
    if options.model:
        print(f"\n{accuracy(specs, options)}")


if __name__ == "__main__":
    main()
