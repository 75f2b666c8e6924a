# A decision for a suspended run is kept, but nothing runs before Resume.
loopl: 1
tools:
  send: {needs_approval: true}
  erase: {needs_approval: true}
model:
  - call: [send, erase]
  - Done.
steps:
  - prompt: Go.
  - crash
  - restart
  - decide: true
  - decide: false
  - restart
  - resume: {at: 50}
expect:
  - Decided: applied
  - Decided: applied
  - ToolRan: {name: send, at: 50}
  - Finished: {outcome: answered, tool_calls: 1}
