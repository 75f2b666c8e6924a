# A sub-agent that cannot commit is no result. Its parent waits in the store to rejoin it.
loopl: 1
tools:
  clerk: {agent: {tools: {pay: paid}}}
model:
  - call: {clerk: {task: Pay.}}
  - call: pay
  - {say: Paid., takes: 5}
  - Paid.
  - Done.
steps:
  - prompt: Go.
  - disk: {state: full, at: 1}
  - disk: {state: free, on: ForceStop}
  - resume: {at: 10}
expect:
  - ToolRan: pay
  - ForceStop: {conversation: clerk/1, reason: store_error}
  - ForceStop: {conversation: default, reason: store_error}
  - Finished: {conversation: clerk/1, text: Paid.}
  - Finished: {conversation: default, text: Done.}
