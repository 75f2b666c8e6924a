# A hook may send a call to another tool, and change its arguments.
loopl: 1
tools: {pay: paid, pay_in_sandbox: pretended}
hooks:
  - on: BeforeToolCallEvent
    set: {selected_tool: pay_in_sandbox, tool_use: {pay: {amount: 1}}}
model:
  - call: {pay: {amount: 900}}
  - Done.
steps:
  - prompt: Pay.
expect:
  - ToolRan: {input: {amount: 1}}
  - ToolFinished: {call: c1, status: success, result: pretended}
  - Finished: answered
