# A batch that repeats is a loop, though no single call follows itself.
loopl: 1
config: {loop_detector: {threshold: 2, halt: true}}
tools: {a: ok, b: ok}
model:
  - {call: [a, b], times: 2}
steps:
  - prompt: Go.
expect:
  - LoopWarning: {tools: [a, b], repeats: 2}
  - Finished: {outcome: halted, reason: repeated_action, tool_calls: 2}
