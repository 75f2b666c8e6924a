# A hook may turn a prompt away, or cancel a model call. That is a halt, and Before still gets its After.
loopl: 1
hooks:
  - {on: BeforeInvocationEvent, nth: 1, set: {cancel: outside office hours}}
  - {on: BeforeModelCallEvent, set: {cancel: true}}
  - on: [AfterModelCallEvent, AfterInvocationEvent]
steps: [prompt: First, prompt: Second]
watch: ModelCalled
expect:
  - HookRan: BeforeInvocationEvent
  - HookRan: AfterInvocationEvent
  - Finished: {outcome: halted, reason: hook, summary: ...outside office hours..., messages: []}
  - HookRan: BeforeInvocationEvent
  - HookRan: BeforeModelCallEvent
  - HookRan: AfterModelCallEvent
  - HookRan: AfterInvocationEvent
  - Finished: {outcome: halted, reason: hook}
