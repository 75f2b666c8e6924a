# A stop that comes while a run is being suspended ends it for good.
loopl: 1
hooks:
  - {on: AfterInvocationEvent, takes: 5}
model:
  - raise: ModelUnavailableError
steps:
  - prompt: Hi
  - stop: {at: 1}
  - get_runs: {at: 10}
expect:
  - Finished: {reason: cancelled, at: 5}
  - Runs: [r1: halted]
