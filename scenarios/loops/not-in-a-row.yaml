# Other arguments in between start the count again.
loopl: 1
config: guarded
tools: {ls: ok}
model:
  - {call: {ls: {path: a}}, times: 2}
  - call: {ls: {path: b}}
  - {call: {ls: {path: a}}, times: 2}
  - Done.
steps:
  - prompt: Go.
watch: LoopWarning
expect:
  - Finished: {outcome: answered, tool_calls: 5}
