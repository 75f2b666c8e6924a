# A family is as old as its newest change, and none of it is erased while any of it is unfinished.
loopl: 1
tools:
  clerk: {agent: {tools: {pay: paid, mail: {needs_approval: true}}}}
  slow: {takes: 100}
model:
  - call: [clerk: {task: Pay.}, slow]
  - call: pay
  - call: mail
steps:
  - prompt: Go.
  - crash: {at: 110}
  - restart
  - list_conversations: 50
  - forget: clerk/1
  - forget: default
  - stop
  - forget: default
  - list_conversations
expect:
  - ToolRan: slow
  - ToolRan: pay
  - Conversations: []
  - Refused: {command: Forget, error: ...clerk...suspended...}
  - Refused: {command: Forget, error: ...default...}
  - Finished: {conversation: clerk/1, reason: cancelled}
  - Finished: {conversation: default, reason: cancelled, tool_calls: 3}
  - Done: Forget
  - Conversations: []
