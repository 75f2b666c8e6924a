"""OpenTelemetry spans for runs, model calls and tool calls, under the GenAI conventions."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from loopl_actors.extras import require
from loopl_actors.hooks import BeforeInvocationEvent, BeforeToolCallEvent, hook
from loopl_actors.log import log
from loopl_actors.protocol import events
from loopl_actors.protocol.commands import AddHook, Subscribe
from loopl_actors.protocol.model import DEFAULT_MODEL, Model
from loopl_actors.protocol.result import AgentResult, Metrics
from loopl_actors.protocol.stream import Usage
from loopl_actors.tools.results import to_json

if TYPE_CHECKING:
    from opentelemetry.trace import Span, TracerProvider


def trace(
    agent: Any,
    model: Model | None = None,
    *,
    tracer_provider: TracerProvider | None = None,
    content: bool = False,
) -> None:
    """Record the runs that an `Agent`, or a supervisor's ref, starts from now on.

    A run's span is a child of the span that was current where its prompt was sent. `model` gives
    the spans its name. With `content`, they hold prompts, answers, arguments and results.
    """
    recorder = _SpanRecorder(model, tracer_provider, content)
    supervisor = getattr(agent, "supervisor", agent)
    supervisor.tell(Subscribe(recorder, states=True))
    supervisor.tell(AddHook(recorder.begin_run))
    supervisor.tell(AddHook(recorder.begin_call))


@dataclass
class _Run:
    """The spans of a run that are open."""

    span: Span | None = None
    chat: Span | None = None
    calls: dict[str, Span] = field(default_factory=dict)
    # The input messages, after hooks have changed them. `None` once the first cycle has started.
    inputs: list[dict[str, Any]] | None = field(default_factory=list)


class _SpanRecorder:
    """Hooks start spans, since they see the caller's span. Events, which always come, end them."""

    def __init__(self, model: Model | None, provider: TracerProvider | None, content: bool) -> None:
        self._otel = require("opentelemetry.trace", "Tracing")
        self._tracer = self._otel.get_tracer("loopl_actors", tracer_provider=provider)
        self._content = content
        self._model = model
        self._provider_name = getattr(model, "provider", "loopl")
        # Only runs that have not ended, so that a hook that outlasts its run starts no span.
        self._runs: dict[tuple[str, str], _Run] = {}
        self._lock = threading.Lock()

    @contextlib.contextmanager
    def _guarded(self) -> Iterator[None]:
        """A fault in a span processor must neither fail a run nor end the subscription."""
        try:
            with self._lock:
                yield
        except Exception as error:
            log.warning("tracing_failed", error=type(error).__name__)

    @hook(BeforeInvocationEvent)
    def begin_run(self, event: BeforeInvocationEvent) -> None:
        with self._guarded():
            if run := self._runs.get((event.conversation, event.run_id)):
                run.span = self._start("invoke_agent", None, None, self._about(event.conversation))
                run.span.set_attribute("loopl.run.id", event.run_id)

    @hook(BeforeToolCallEvent)
    def begin_call(self, event: BeforeToolCallEvent) -> None:
        from opentelemetry.context import attach

        with self._guarded():
            run, use = self._runs.get((event.conversation, event.run_id)), event.tool_use
            if not (run and run.span):
                return
            if use.id not in run.calls:
                # The name of a tool that does not exist is the model's own text.
                name = event.selected_tool.name if event.selected_tool else "unknown"
                about = {"tool.name": name, "tool.call.id": use.id, "tool.type": "function"}
                run.calls[use.id] = self._start("execute_tool", name, run.span, about)
            # This context is the call's own copy, so there is nothing to restore.
            attach(self._otel.set_span_in_context(run.calls[use.id]))

    # It denies no call, so `recall` and `memory` go on offering matches.
    vars(begin_call)["only_observes"] = True

    def tell(self, event: events.Event) -> None:
        with self._guarded():
            key = event.conversation, event.run_id
            run = self._runs.setdefault(key, _Run())
            if isinstance(event, events.Terminal):
                del self._runs[key]
            if run.span:
                self._follow(run, run.span, event)

    def _follow(self, run: _Run, span: Span, event: events.Event) -> None:
        match event:
            case events.MessageAdded(message) if self._content and run.inputs is not None:
                run.inputs.append(_message(message.role, message.text))
                span.set_attribute("gen_ai.input.messages", to_json(run.inputs))
            case events.CycleStarted():
                run.inputs = None
            case events.StateChanged("CallingModel", chosen):
                self._end_chat(run, "retried")
                about = self._about(event.conversation)
                if chosen not in ("", DEFAULT_MODEL):
                    about |= (named := {"provider.name": "loopl", "request.model": chosen})
                    span.set_attributes({f"gen_ai.{key}": value for key, value in named.items()})
                run.chat = self._start("chat", about.get("request.model"), span, about)
            case events.StateChanged("ReducingContext"):
                self._end_chat(run, "context_overflow")
            case events.Throttle():
                self._end_chat(run, "throttled")
            case events.ModelFallback(name) if run.chat:
                run.chat.set_attribute("gen_ai.response.model", name)
            case events.ModelResponded(stop_reason, usage) if run.chat:
                run.chat.set_attribute("gen_ai.response.finish_reasons", [stop_reason])
                run.chat.set_attributes(_tokens(usage) if usage else {})
                self._end_chat(run, None)
            case events.ApprovalNeeded(_, use) if use.id in run.calls:
                run.calls[use.id].add_event("approval_needed")
            case events.ResultNeeded(use) if use.id in run.calls:
                run.calls[use.id].add_event("result_needed")
            case events.ToolStarted(use) if use.id in run.calls:
                run.calls[use.id].add_event("started")
            case events.ToolFinished(use, result) if call := run.calls.pop(use.id, None):
                if self._content:
                    call.set_attribute("gen_ai.tool.call.arguments", to_json(use.input))
                    call.set_attribute("gen_ai.tool.call.result", result.content)
                self._end(call, "tool_error" if result.status == "error" else None)
            case events.ContextReduced(before, after):
                span.add_event("context_reduced", {"tokens_before": before, "tokens_after": after})
            case events.Terminal(result):
                self._end_run(run, span, result)

    def _about(self, conversation: str) -> dict[str, str]:
        about = {"provider.name": self._provider_name, "conversation.id": conversation}
        name = getattr(self._model, "name", None)
        return about | ({"request.model": name} if name else {})

    def _start(
        self, operation: str, target: str | None, parent: Span | None, about: dict[str, str]
    ) -> Span:
        kinds, about = self._otel.SpanKind, about | {"operation.name": operation}
        span: Span = self._tracer.start_span(
            f"{operation} {target}" if target else operation,
            context=self._otel.set_span_in_context(parent) if parent else None,
            kind=kinds.CLIENT if operation == "chat" else kinds.INTERNAL,
            attributes={f"gen_ai.{key}": value for key, value in about.items()},
        )
        return span

    def _end(self, span: Span, error: str | None) -> None:
        if error:
            span.set_attribute("error.type", error)
            span.set_status(self._otel.StatusCode.ERROR)
        span.end()

    def _end_chat(self, run: _Run, error: str | None) -> None:
        if chat := run.chat:
            run.chat = None
            self._end(chat, error)

    def _end_run(self, run: _Run, span: Span, result: AgentResult) -> None:
        reason = result.reason or result.outcome
        self._end_chat(run, reason)
        for call in run.calls.values():
            self._end(call, reason)
        span.set_attributes({"loopl.run.outcome": result.outcome, "loopl.run.reason": reason})
        span.set_attributes(_tokens(result.metrics))
        if self._content:
            answer = _message("assistant", result.text) | {"finish_reason": reason}
            span.set_attribute("gen_ai.output.messages", to_json([answer]))
        self._end(span, reason if result.outcome == "failed" else None)


def _tokens(spent: Usage | Metrics) -> dict[str, int]:
    return {
        "gen_ai.usage.input_tokens": spent.input_tokens,
        "gen_ai.usage.output_tokens": spent.output_tokens,
        "gen_ai.usage.cache_read.input_tokens": spent.cached_tokens,
    }


def _message(role: str, text: str) -> dict[str, Any]:
    return {"role": role, "parts": [{"type": "text", "content": text}]}
