# A reply resets the backoff.
loopl: 1
tools: {now: noon}
model:
  - {raise: ModelThrottledError, times: 2}
  - call: now
  - raise: ModelThrottledError
  - It is noon.
steps:
  - prompt: What time is it?
expect:
  - Throttle: 4
  - Throttle: 8
  - Throttle: 4
  - Finished: {outcome: answered, at: 16}
