# With no detector there is no warning.
loopl: 1
config: {loop_detector: null}
tools: {poll: not yet}
model:
  - {call: poll, times: 6}
  - Done.
steps:
  - prompt: Wait for it.
watch: LoopWarning
expect:
  - Finished: {outcome: answered, tool_calls: 6}
