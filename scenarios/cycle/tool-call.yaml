# A call runs, its result is appended, and the model gets the whole conversation again.
loopl: 1
tools:
  add: {returns: 3, takes: 2}
model:
  - call: {add: {a: 1, b: 2}}
  - It is 3.
steps:
  - prompt: What is 1 + 2?
watch: all
expect:
  - Accepted
  - MessageAdded: {user: "What is 1 + 2?"}
  - CycleStarted: 1
  - State: CallingModel
  - ModelCalled: {messages: [{user: "What is 1 + 2?"}], tools: [add]}
  - ToolUseStream: {name: add, delta: {a: 1, b: 2}}
  - ModelResponded: tool_use
  - MessageAdded: {call: [add]}
  - State: RunningTools
  - ToolStarted: {name: add, input: {a: 1, b: 2}, at: 0}
  - ToolRan: add
  - ToolFinished: {name: add, status: success, result: 3, at: 2}
  - MessageAdded: {results: [3]}
  - CycleStarted: 2
  - State: CallingModel
  - ModelCalled: [{user: "What is 1 + 2?"}, {call: [add]}, {results: [3]}]
  - Text: It is 3.
  - ModelResponded: end_turn
  - MessageAdded: {assistant: It is 3.}
  - State: Idle
  - Finished: {outcome: answered, text: It is 3., cycle_count: 2, tool_calls: 1}
