# A pending approval survives with its deadline. After Resume and Decide the tool has run once.
loopl: 1
tools:
  send: {returns: sent, needs_approval: true}
model: [call: send, Sent.]
steps:
  - prompt: Send it.
  - crash: {on: ApprovalNeeded}
  - restart: {at: 100}
  - get_approvals
  - resume
  - decide: true
expect:
  - ApprovalNeeded: {deadline: 3600, at: 0}
  - Approvals: [send]
  - ApprovalNeeded: {deadline: 3600, at: 100}
  - Decided: applied
  - ToolRan: send
  - Finished: answered
