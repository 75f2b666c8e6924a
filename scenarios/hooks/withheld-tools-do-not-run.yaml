# A call runs only if its request offered the tool, also when a restart comes in between.
loopl: 1
tools: {read: ok, wipe: wiped}
hooks:
  - {on: BeforeModelCallEvent, nth: 1, set: {tools: [read]}}
  - {on: BeforeToolsEvent, nth: 1, takes: 5}
  - {on: BeforeToolCallEvent, tool: wipe, set: {selected_tool: wipe}}
model: [call: [wipe, read], call: wipe, Done.]
steps:
  - prompt: Go.
  - crash: {at: 1}
  - restart
  - resume
expect:
  - ToolFinished: {name: wipe, status: error, result: "...The tools are: read."}
  - ToolFinished: {name: read, status: success}
  - ToolFinished: {name: wipe, status: success}
  - Finished: answered
