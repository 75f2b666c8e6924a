# After hooks run in reverse, and all of them run, even when the step between them failed.
loopl: 1
hooks:
  - {name: outer, on: [BeforeModelCallEvent, AfterModelCallEvent]}
  - {name: inner, on: [BeforeModelCallEvent, AfterModelCallEvent]}
model:
  - raise: ValueError
steps:
  - prompt: Hi
expect:
  - HookRan: {name: outer, event: BeforeModelCallEvent}
  - HookRan: {name: inner, event: BeforeModelCallEvent}
  - HookRan: {name: inner, event: AfterModelCallEvent}
  - HookRan: {name: outer, event: AfterModelCallEvent}
  - ForceStop: {cause: ValueError}
