# A denied call never runs, and the model reads the reason. A decision cannot be changed.
loopl: 1
tools:
  send: {needs_approval: true}
model:
  - call: send
  - {say: I will not send it., takes: 5}
steps:
  - prompt: Send it.
  - decide: {allow: false, reason: Wrong address.}
  - decide: {allow: true, call: c1}
  - decide: {allow: true, approval_id: never-issued}
watch: ToolRan
expect:
  - Decided: applied
  - ToolFinished: {status: error, result: ...denied...Wrong address.}
  - Decided: expired
  - Decided: unknown
  - Finished: answered
