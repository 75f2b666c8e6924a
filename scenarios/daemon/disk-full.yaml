# A run that cannot be recorded fails before its tool starts. With room again, it can be resumed.
loopl: 1
tools: {pay: paid}
model:
  - {call: pay, takes: 5}
  - call: pay
  - Paid.
steps:
  - prompt: Pay.
  - disk: full
  - get_status: {at: 10}
  - disk: free
  - resume
expect:
  - ForceStop: {outcome: failed, reason: store_error, cause: StoreError, at: 5}
  - Status: {store_error: ...disk is full...}
  - ToolRan: {name: pay, at: 10}
  - Finished: answered
