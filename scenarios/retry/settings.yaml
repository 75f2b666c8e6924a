# A server's own wait is honoured, and no wait is longer than max_delay.
loopl: 1
config: {retry: {max_attempts: 4, initial_delay: 1, max_delay: 20}}
model:
  - {raise: ModelThrottledError, retry_after: 15}
  - raise: ModelThrottledError
  - {raise: ModelThrottledError, retry_after: 500}
  - raise: ModelThrottledError
steps:
  - prompt: Hi
expect:
  - Throttle: 15
  - Throttle: 2
  - Throttle: 20
  - ForceStop: {outcome: failed, at: 37}
