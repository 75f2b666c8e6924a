# The sequential executor starts a call only when the one before it has finished.
loopl: 1
config: {tool_executor: sequential}
tools:
  slow: {takes: 5}
  quick: {takes: 1}
model:
  - call: [slow, quick]
  - Done.
steps:
  - prompt: Go.
expect:
  - ToolStarted: {name: slow, at: 0}
  - ToolFinished: {name: slow, at: 5}
  - ToolStarted: {name: quick, at: 5}
  - ToolFinished: {name: quick, at: 6}
  - Finished: answered
