# The guarded configuration halts after 20 cycles.
loopl: 1
config: guarded
tools: {left: ok, right: ok}
model:
  - {call: left}
  - {call: right}
  - {call: left, times: 2}
  - {call: right, times: 2}
  - {call: left, times: 2}
  - {call: right, times: 2}
  - {call: left, times: 2}
  - {call: right, times: 2}
  - {call: left, times: 2}
  - {call: right, times: 2}
  - {call: left, times: 2}
steps:
  - prompt: Walk.
watch: LoopWarning
expect:
  - Finished: {outcome: halted, reason: budget, cycle_count: 20, tool_calls: 20}
