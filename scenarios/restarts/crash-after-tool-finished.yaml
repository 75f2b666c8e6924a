# A result that was announced is in the store. Calls that had not started run after Resume.
loopl: 1
config: {tool_executor: sequential}
tools:
  first: one
  second: {returns: two}
hooks:
  - {on: BeforeToolCallEvent, tool: second, nth: 1, takes: 5}
model:
  - call: [first, second]
  - Done.
steps:
  - prompt: Go.
  - crash: {on: ToolFinished}
  - restart
  - resume
expect:
  - ToolRan: first
  - ToolRan: second
  - Finished: {messages: [..., ..., {results: [one, two]}, ...]}
