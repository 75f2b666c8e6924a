# A deferred call keeps its deadline over a crash, and its tool is not run again.
loopl: 2
tools:
  build: {defer: 7200}
  read: {returns: the log}
model:
  - call: [build: {branch: main}, read]
  - It is green.
steps:
  - prompt: Build it.
  - crash: {at: 60}
  - restart
  - get_pending
  - resume
  - deliver: {result: green, at: 3600}
  - deliver: {result: red, call: c1}
watch: ToolRan
expect:
  - ToolRan: {name: build}
  - ToolRan: {name: read}
  - ResultNeeded: {name: build, deadline: 7200}
  - Pending: [build]
  - ResultNeeded: {name: build, deadline: 7200, at: 60}
  - Delivered: applied
  - Finished: {messages: [..., ..., {results: [green, the log]}, ...], at: 3600}
  - Delivered: expired
