# A sub-agent that finds no model is suspended with its parent, whose other call finishes first.
loopl: 1
tools:
  clerk: {agent: {tools: {pay: paid}}}
  look: {returns: seen, takes: 5}
model:
  - call: [clerk: {task: Pay.}, look]
  - call: pay
  - raise: ModelUnavailableError
  - Paid.
  - Done.
steps:
  - prompt: Go.
  - resume: {conversation: clerk/1, at: 60}
expect:
  - ToolRan: look
  - ToolRan: pay
  - ForceStop: {conversation: clerk/1, at: 0}
  - ForceStop: {conversation: default, cause: ModelUnavailableError, at: 5}
  - Finished: {conversation: clerk/1, text: Paid.}
  - Finished: {messages: [..., ..., {results: [Paid., seen]}, ...]}
