# A hook that raises fails closed: the call that it guards does not run.
loopl: 1
tools: {erase: gone}
hooks:
  - {on: BeforeToolCallEvent, raise: KeyError}
  - on: AfterToolCallEvent
model: [call: erase, It did not work.]
steps:
  - prompt: Erase it.
watch: ToolRan
expect:
  - HookRan: BeforeToolCallEvent
  - HookRan: AfterToolCallEvent
  - ToolFinished: {status: error, result: ...hook failed...}
  - Finished: answered
