# A stop lets a running hook finish, skips the step that it guards, and still runs the After hooks.
loopl: 1
hooks:
  - {on: BeforeModelCallEvent, takes: 5}
  - on: [AfterModelCallEvent, AfterInvocationEvent]
steps:
  - prompt: Hi
  - stop: {at: 1}
watch: ModelCalled
expect:
  - HookRan: BeforeModelCallEvent
  - HookRan: {event: AfterModelCallEvent, at: 5}
  - HookRan: AfterInvocationEvent
  - Finished: {reason: cancelled, at: 5}
