"""Opens what a supervisor's children own, starts those children, and closes it all again."""

import asyncio
import contextlib
import os
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from msgspec.structs import replace

from loopl_actors.actors.hook_bus import HookBus, HookRegistry
from loopl_actors.actors.model.actor import ModelActor, ModelRegistry
from loopl_actors.actors.store import StoreActor
from loopl_actors.actors.tool_pool import ToolPool, ToolRegistry
from loopl_actors.cycle.agent_spec import AgentSpec
from loopl_actors.protocol import queries
from loopl_actors.protocol.config import AgentConfig
from loopl_actors.protocol.content import clean
from loopl_actors.protocol.model import Model
from loopl_actors.protocol.tool import Tool
from loopl_actors.runtime.actor import Inbox
from loopl_actors.runtime.children import ChildSupervisor
from loopl_actors.runtime.clock import Clock, SystemClock
from loopl_actors.runtime.threads import DaemonThreadPool, LoopThread
from loopl_actors.storage import open_channel, open_store
from loopl_actors.storage.channel import Channel
from loopl_actors.window.sliding import SlidingWindowConversationManager

# How many slow reads of a store file go on at once.
READERS = 2


class Resources:
    """The arguments are the supervisor's. If anything fails to open, all the rest is closed."""

    # Only with a shared store: replicas keep real time, whichever clock their runs are given.
    real_time: Clock

    def __init__(
        self,
        inbox: Inbox,
        model: Model,
        models: Mapping[str, Model] | None,
        tools: Iterable[Tool | Callable[..., Any]],
        system_prompt: str,
        hooks: Iterable[Any],
        store: str | os.PathLike[str] | None,
        private: bool,
        config: AgentConfig,
        loop: asyncio.AbstractEventLoop | None,
        clock: Clock | None,
    ) -> None:
        with contextlib.ExitStack() as self._opened:
            self.clock = SystemClock() if clock is None else clock
            self._close_later(self.clock)
            self.loop = LoopThread("loopl-tool-loop", config.limits.threads)
            self.loop.host_loop = loop
            self.tools = ToolRegistry(tools, config, self.clock, self.loop)
            self.hooks = HookRegistry(hooks, config, self.clock, self.loop)
            self.models = ModelRegistry(model, models, config, self.clock, self.hooks.executor)
            self.models.check_sub_agents(self.tools.by_name.values())
            sliding = SlidingWindowConversationManager().reduce_context
            pure = sliding if config.conversation_manager is None else None
            spec = AgentSpec(config, clean(system_prompt), pure_manager=pure)
            pools = self.hooks.executor, self.tools.executor, self.tools.searcher
            self._close_later(self.models, *(each.threads for each in pools), self.loop)
            self._open_store(store, private, inbox)
            durable, state_path = bool(self.store.location), self.store.state_path
            self.spec = replace(spec, durable=durable, state_path=state_path)
            self.models.open()
            self._start_children(inbox)
            self._opened = self._opened.pop_all()

    def _open_store(
        self, location: str | os.PathLike[str] | None, private: bool, inbox: Inbox
    ) -> None:
        store = self.store = open_store(location)
        self._close_later(store)
        self.channel: Channel | None = None
        # In a shared store, it is the channel that keeps others out of a private supervisor's way.
        if store.is_shared or (store.location and not private):
            self.channel = open_channel(location, daemon=not private, private=private)
            self.channel.start(inbox.post)
            self._close_later(self.channel)
        if store.is_shared:
            self.real_time = SystemClock()
            self._close_later(self.real_time)
        # What earlier supervisors have left.
        self.unfinished = store.read(queries.CountUnfinished())
        self.orphans = () if store.is_shared else store.read(queries.FindOrphans())
        self.stored_schedules = store.read(queries.CountSchedules())

    def _start_children(self, inbox: Inbox) -> None:
        readers = DaemonThreadPool("loopl-reader", READERS)
        self.children = ChildSupervisor(inbox, self.clock, self.spec.config.limits.max_restarts)
        self._close_later(readers, self.children)
        self.children.start(StoreActor, self.store, readers)
        self.children.start(ModelActor, self.models)
        self.children.start(ToolPool, self.tools)
        self.children.start(HookBus, self.hooks)

    def agent_spec(self) -> AgentSpec:
        """The agent as the children have it now, for the cycle's next step."""
        tools, hooks = self.tools.by_name, self.hooks.by_event
        return replace(self.spec, tools=tools, hooks=hooks, models=self.models.specs())

    @property
    def abandoned_threads(self) -> int:
        return sum(len(each.executor.abandoned) for each in (self.models, self.tools, self.hooks))

    def _close_later(self, *resources: Any) -> None:
        for each in resources:
            self._opened.callback(each.close)

    def close(self) -> None:
        """In the reverse order of opening. Safe to repeat."""
        self._opened.close()
