# Calls that were waiting their turn never start.
loopl: 1
config: {tool_executor: sequential}
tools:
  first: {takes: 5}
  second: {}
model:
  - call: [first, second]
steps:
  - prompt: Go.
  - stop: {at: 1}
expect:
  - ToolRan: first
  - Finished: {reason: cancelled, messages: [..., ..., {results: [Abandoned..., Not run...]}]}
