# BeforeTools may refuse all the calls of a reply. Each gets a result, and the run goes on.
loopl: 1
tools: {a: ok, b: ok}
hooks:
  - {on: BeforeToolsEvent, set: {cancel: Read-only mode.}}
model:
  - call: [a, b]
  - I cannot.
steps:
  - prompt: Go.
watch: ToolRan
expect:
  - ToolFinished: {name: a, status: error, result: ...Read-only mode.}
  - ToolFinished: {name: b, status: error, result: ...Read-only mode.}
  - Finished: answered
