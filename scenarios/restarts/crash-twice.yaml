# However often the process dies, an interrupted call gets one result and no second run.
loopl: 1
tools:
  pay: {takes: 10}
model:
  - call: pay
  - {prefill: 10}
  - Done.
steps:
  - prompt: Pay.
  - crash: {at: 1}
  - restart
  - resume
  - crash: {at: 2}
  - restart
  - resume
expect:
  - ToolRan: pay
  - ToolFinished: {status: error, result: ...may or may not have run...}
  - Finished: {messages: [{user: Pay.}, {call: [pay]}, {results: [...]}, {assistant: Done.}]}
