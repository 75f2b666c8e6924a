# A hook that is added during a run applies from the next run on, so no After comes without its Before.
loopl: 1
model:
  - {say: One., takes: 5}
  - Two.
steps:
  - prompt: First
  - add_hook: {hook: {on: [BeforeInvocationEvent, AfterInvocationEvent]}}
  - prompt: Second
expect:
  - Finished: {run: r1}
  - HookRan: {run: r2, event: BeforeInvocationEvent}
  - HookRan: {run: r2, event: AfterInvocationEvent}
  - Finished: {run: r2}
