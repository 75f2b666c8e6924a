# A throttled model is tried six times, with waits of 4, 8, 16, 32 and 64 s, each announced first.
loopl: 1
model:
  - {raise: ModelThrottledError, times: 6}
steps:
  - prompt: Hi
expect:
  - Throttle: {delay: 4, at: 0}
  - Throttle: {delay: 8, at: 4}
  - Throttle: {delay: 16, at: 12}
  - Throttle: {delay: 32, at: 28}
  - Throttle: {delay: 64, at: 60}
  - ForceStop: {outcome: failed, cause: ModelThrottledError, at: 124}
