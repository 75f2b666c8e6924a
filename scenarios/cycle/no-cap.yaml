# By default nothing counts cycles: a task that needs 40 calls gets them.
loopl: 1
tools: {left: ok, right: ok}
model:
  - {call: left, times: 20}
  - {call: right, times: 20}
  - Done.
steps:
  - prompt: Walk.
expect:
  - Finished: {outcome: answered, cycle_count: 41, tool_calls: 40}
