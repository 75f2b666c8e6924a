# The nine events of a run with one call, in order.
loopl: 1
tools: {now: noon}
hooks: [all]
model: [call: now, It is noon.]
steps:
  - prompt: What time is it?
expect:
  - HookRan: BeforeInvocationEvent
  - HookRan: MessageAddedEvent
  - HookRan: BeforeModelCallEvent
  - ModelCalled
  - HookRan: AfterModelCallEvent
  - HookRan: MessageAddedEvent
  - HookRan: BeforeToolsEvent
  - HookRan: BeforeToolCallEvent
  - ToolRan
  - HookRan: AfterToolCallEvent
  - HookRan: MessageAddedEvent
  - HookRan: AfterToolsEvent
  - HookRan: BeforeModelCallEvent
  - ModelCalled
  - HookRan: AfterModelCallEvent
  - HookRan: MessageAddedEvent
  - HookRan: AfterInvocationEvent
  - Finished: answered
