"""The public names, which users import from `loopl_actors`. `X as X` marks one as exported."""

from loopl_actors import events as events, hooks as hooks
from loopl_actors.actors.supervisor import Supervisor as Supervisor
from loopl_actors.agent import Agent as Agent
from loopl_actors.extras import MissingExtraError as MissingExtraError
from loopl_actors.hooks import hook as hook
from loopl_actors.models.fallback import FallbackModel as FallbackModel
from loopl_actors.models.local.model import LocalModel as LocalModel
from loopl_actors.models.remote.anthropic import AnthropicModel as AnthropicModel
from loopl_actors.models.remote.ollama import OllamaModel as OllamaModel
from loopl_actors.models.remote.openai import OpenAIModel as OpenAIModel
from loopl_actors.protocol.answers import (
    Approvals as Approvals,
    ConversationInfo as ConversationInfo,
    Conversations as Conversations,
    Decided as Decided,
    Decision as Decision,
    Decisions as Decisions,
    Delivered as Delivered,
    Done as Done,
    Messages as Messages,
    Pending as Pending,
    Refused as Refused,
    RunInfo as RunInfo,
    Runs as Runs,
    ScheduleInfo as ScheduleInfo,
    Schedules as Schedules,
    Status as Status,
    ToolState as ToolState,
)
from loopl_actors.protocol.commands import (
    AddHook as AddHook,
    AddTool as AddTool,
    Decide as Decide,
    Deliver as Deliver,
    Forget as Forget,
    ForgetNotes as ForgetNotes,
    GetApprovals as GetApprovals,
    GetDecisions as GetDecisions,
    GetImage as GetImage,
    GetMessages as GetMessages,
    GetPending as GetPending,
    GetRuns as GetRuns,
    GetSchedules as GetSchedules,
    GetState as GetState,
    GetStatus as GetStatus,
    ListConversations as ListConversations,
    Prompt as Prompt,
    RemoveTool as RemoveTool,
    ReplaceMessages as ReplaceMessages,
    Resume as Resume,
    Schedule as Schedule,
    Shutdown as Shutdown,
    Stop as Stop,
    Subscribe as Subscribe,
    Unschedule as Unschedule,
    Unsubscribe as Unsubscribe,
)
from loopl_actors.protocol.config import (
    AgentConfig as AgentConfig,
    Budget as Budget,
    ConversationManager as ConversationManager,
    Limits as Limits,
    LoopDetector as LoopDetector,
    Retry as Retry,
    Window as Window,
)
from loopl_actors.protocol.content import (
    Message as Message,
    ReasoningBlock as ReasoningBlock,
    StoredMessage as StoredMessage,
    TextBlock as TextBlock,
    ToolResult as ToolResult,
    ToolSpec as ToolSpec,
    ToolUse as ToolUse,
    printable as printable,
)
from loopl_actors.protocol.errors import (
    BusyError as BusyError,
    ContextWindowOverflowError as ContextWindowOverflowError,
    EventLoopError as EventLoopError,
    LooplError as LooplError,
    MaxTokensReachedError as MaxTokensReachedError,
    ModelCrashedError as ModelCrashedError,
    ModelThrottledError as ModelThrottledError,
    ModelUnavailableError as ModelUnavailableError,
    NoDaemonError as NoDaemonError,
    NoVisionError as NoVisionError,
    RefusedError as RefusedError,
    RequestRejectedError as RequestRejectedError,
    StoreError as StoreError,
)
from loopl_actors.protocol.image import Image as Image
from loopl_actors.protocol.model import Model as Model, ModelRequest as ModelRequest
from loopl_actors.protocol.result import AgentResult as AgentResult, Metrics as Metrics
from loopl_actors.protocol.stream import (
    ContentBlockDelta as ContentBlockDelta,
    ContentBlockStart as ContentBlockStart,
    ContentBlockStop as ContentBlockStop,
    Loading as Loading,
    MessageStart as MessageStart,
    MessageStop as MessageStop,
    Metadata as Metadata,
    StreamEvent as StreamEvent,
    Usage as Usage,
)
from loopl_actors.protocol.tool import (
    Deferred as Deferred,
    Tool as Tool,
    ToolContext as ToolContext,
)
from loopl_actors.tools import (
    calculator as calculator,
    current_time as current_time,
    memory as memory,
    recall as recall,
    sub_agent as sub_agent,
    tool as tool,
)
from loopl_actors.tools.ask_user import ask_user as ask_user
from loopl_actors.tools.mcp.tools import MCPServerError as MCPServerError, MCPTools as MCPTools
from loopl_actors.tracing import trace as trace
from loopl_actors.window.sliding import (
    SlidingWindowConversationManager as SlidingWindowConversationManager,
    trim_history as trim_history,
)
from loopl_actors.window.summarizing import (
    SummarizingConversationManager as SummarizingConversationManager,
)
