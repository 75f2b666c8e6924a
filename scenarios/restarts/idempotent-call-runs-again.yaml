# After a crash an idempotent call runs again as the same call, and its approval still stands.
loopl: 1
config: {budget: {max_tool_calls: 2}}
tools:
  sync: {idempotent: true, needs_approval: true, takes: 10, returns: synced, state: {synced: true}}
  send: {takes: 10, state: {sent: true}}
model:
  - call: [sync, send]
steps:
  - prompt: Go.
  - decide: true
  - crash: {at: 1}
  - restart
  - get_state
  - resume
  - get_state: {at: 20}
expect:
  - ToolRan: send
  - ApprovalNeeded: sync
  - ToolRan: {name: sync, call: c1}
  - ToolState: {state: {}}
  - ToolFinished: {name: send, status: error, result: ...may or may not have run.}
  - ToolRan: {name: sync, call: c1}
  - ToolFinished: {name: sync, result: synced}
  - Finished: {reason: budget, tool_calls: 2}
  - ToolState: {state: {synced: true}}
