# A message whose hook had to run again after a crash is not announced once more after an outage.
loopl: 1
hooks:
  - {on: MessageAddedEvent, takes: 5}
model: [raise: ModelUnavailableError, Hello.]
steps:
  - prompt: Hi
  - crash: {at: 1}
  - restart
  - resume
  - resume: {on: ForceStop}
expect:
  - HookRan: {at: 0}
  - HookRan: {at: 1}
  - ForceStop: {at: 6}
  - HookRan: {at: 6}
  - Finished: {text: Hello., at: 11}
