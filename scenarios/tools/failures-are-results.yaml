# Whatever goes wrong with a call, the model reads why and the run goes on. Nothing is retried.
loopl: 1
config: {tool_executor: sequential}
tools:
  broken: {raise: {OSError: no such disk}}
  quits: {raise: SystemExit}
  add:
    schema: {type: object, properties: {a: {type: integer}}, required: [a]}
model:
  - call: [broken, quits, subtract, add: {a: one}, add: "a=1"]
  - None of that worked.
steps:
  - prompt: Go.
watch: Throttle
expect:
  - ToolRan: broken
  - ToolFinished: {name: broken, status: error, result: "OSError: no such disk"}
  - ToolRan: quits
  - ToolFinished: {name: quits, status: error, result: SystemExit}
  - ToolFinished: {name: subtract, status: error, result: "...no tool named...broken, quits, add..."}
  - ToolFinished: {name: add, status: error, result: ...integer...}
  - ToolFinished: {name: add, status: error, result: ...JSON object...}
  - Finished: answered
