# A gated call waits, while the others of its batch go on. It runs once it is allowed.
loopl: 1
tools:
  send: {returns: sent, needs_approval: true}
  read: {returns: the draft, takes: 1}
model:
  - call: [send: {to: ann}, read]
  - Sent.
steps:
  - prompt: Send it.
  - get_approvals: {at: 30}
  - decide: true
  - get_approvals
expect:
  - ToolRan: {name: read, at: 0}
  - ApprovalNeeded: {name: send, input: {to: ann}, deadline: 3600}
  - Approvals: [send]
  - Decided: applied
  - ToolRan: {name: send, at: 30}
  - Finished: {messages: [..., ..., {results: [sent, the draft]}, ...]}
  - Approvals: []
