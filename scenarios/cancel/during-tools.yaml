# Every call gets a result: a finished one its own, the others one that says what became of them.
loopl: 1
tools:
  done: {returns: real, takes: 1}
  fetch: {returns: late, takes: 9, async: true}
  block: {returns: late, takes: 9}
  gated: {needs_approval: true}
model:
  - call: [done, fetch, block, gated]
steps:
  - prompt: Go.
  - stop: {at: 2}
  - get_messages: {at: 20}
expect:
  - Finished: {outcome: halted, reason: cancelled, at: 2}
  - Messages:
      - user: Go.
      - call: [done, fetch, block, gated]
      - results: [real, Cancelled..., ...may still be running..., Not run...stopped...]
