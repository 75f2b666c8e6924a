# What a run has spent still counts after a restart.
loopl: 1
config: {budget: {max_iterations: 2}}
tools: {a: ok, b: ok}
model:
  - call: a
  - {prefill: 10}
  - call: b
steps:
  - prompt: Go.
  - crash: {at: 1}
  - restart
  - resume
expect:
  - Finished: {outcome: halted, reason: budget, cycle_count: 2, tool_calls: 2}
