# Calls past max_tool_calls are not run, but each gets a result.
loopl: 1
tools: {a: ok, b: ok, c: ok}
model:
  - call: [a, b, c]
steps:
  - prompt: {text: Go., budget: {max_tool_calls: 2}}
expect:
  - ToolRan: a
  - ToolRan: b
  - Finished:
      outcome: halted
      reason: budget
      tool_calls: 2
      messages: [..., ..., {results: [ok, ok, Not run...budget...]}]
