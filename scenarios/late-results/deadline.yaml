# With no result by its deadline the call fails, and the model is told that its work may go on.
loopl: 2
tools:
  build: {defer: 0.2}
model:
  - call: build
  - I heard nothing.
steps:
  - prompt: {text: Build it., at: 0.1}
  - deliver: {result: green, at: 1}
expect:
  - ToolFinished: {status: error, result: "No result: none was delivered in time...", at: 0.3}
  - Finished: answered
  - Delivered: expired
