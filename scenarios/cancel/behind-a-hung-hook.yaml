# A stop waits for one timeout of a hook that hangs, not for one a call or one an event.
loopl: 1
tools: {a: ok, b: ok, c: ok, d: ok, e: ok}
hooks:
  - {on: [BeforeToolCallEvent, AfterToolCallEvent, AfterToolsEvent], takes: 1000}
  - {on: AfterInvocationEvent}
model: [call: [a, b, c, d, e]]
steps:
  - prompt: Go.
  - stop: {at: 1}
expect:
  - HookRan: BeforeToolCallEvent
  - HookRan: {event: AfterInvocationEvent, at: 60}
  - Finished: {reason: cancelled, at: 60}
