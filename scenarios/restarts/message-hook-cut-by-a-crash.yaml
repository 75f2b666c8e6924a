# A MessageAdded hook that a crash cut short runs again, and one that had returned does not.
loopl: 1
hooks:
  - {on: MessageAddedEvent, takes: 5}
model: [Hello.]
steps:
  - prompt: Hi
  - crash: {at: 7}
  - restart
  - resume
expect:
  - HookRan: {at: 0}
  - HookRan: {at: 5}
  - HookRan: {at: 7}
  - Finished: {text: Hello., at: 12}
