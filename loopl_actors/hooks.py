"""Hooks: functions that see, and may change, each step of a run."""

import inspect
from collections.abc import Callable, Iterable, Mapping
from typing import Any, TypeVar

from loopl_actors.protocol.hooks import (
    AfterInvocationEvent as AfterInvocationEvent,
    AfterModelCallEvent as AfterModelCallEvent,
    AfterToolCallEvent as AfterToolCallEvent,
    AfterToolsEvent as AfterToolsEvent,
    BeforeInvocationEvent as BeforeInvocationEvent,
    BeforeModelCallEvent as BeforeModelCallEvent,
    BeforeToolCallEvent as BeforeToolCallEvent,
    BeforeToolsEvent as BeforeToolsEvent,
    Hook,
    HookEvent as HookEvent,
    MessageAddedEvent as MessageAddedEvent,
    ModelStopResponse as ModelStopResponse,
)

F = TypeVar("F", bound=Callable[..., Any])
Registry = Mapping[type[HookEvent], tuple[Hook, ...]]


def hook(*events: type[HookEvent]) -> Callable[[F], F]:
    """Mark a function or method, sync or async, as a hook of these events."""
    if not events or not all(event in HookEvent.__subclasses__() for event in events):
        raise TypeError("say which events the hook is for, as in @hook(BeforeToolCallEvent)")

    def mark(function: F) -> F:
        if inspect.isgeneratorfunction(function) or inspect.isasyncgenfunction(function):
            raise TypeError(f"{function.__name__} yields, so as a hook it would never run")
        vars(getattr(function, "__func__", function))["loopl_events"] = (
            *events_of(function),
            *events,
        )
        return function

    return mark


def events_of(candidate: Any) -> tuple[type[HookEvent], ...]:
    events = getattr(getattr(candidate, "__func__", candidate), "loopl_events", ())
    return tuple(dict.fromkeys(events)) if isinstance(events, tuple) else ()


def register(registry: Registry, providers: Iterable[Any]) -> Registry:
    """A registry with more hooks. A provider is a hook, or an object whose methods are hooks."""
    hooks = dict(registry)
    for provider in providers:
        members = {n: m for kind in type(provider).__mro__[::-1] for n, m in vars(kind).items()}
        found = [getattr(provider, name) for name, member in members.items() if events_of(member)]
        if events_of(provider):
            found = [provider]
        if not found:
            raise TypeError(
                f"{provider!r} is not a hook; mark it, as in @hook(BeforeToolCallEvent)"
            )
        for each in found:
            for event in events_of(each):
                hooks[event] = (*hooks.get(event, ()), each)
    return hooks
