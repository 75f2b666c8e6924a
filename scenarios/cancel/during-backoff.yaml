# A stop ends the wait, and the model is not tried again.
loopl: 1
model:
  - raise: ModelThrottledError
steps:
  - prompt: Hi
  - stop: {on: Throttle, after: 1}
expect:
  - ModelCalled
  - Finished: {reason: cancelled, at: 1}
