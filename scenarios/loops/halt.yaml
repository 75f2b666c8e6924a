# Guarded, the third identical call does not run. The halt names the loop and its likely cause.
loopl: 1
config: guarded
tools: {ls: a.txt}
model:
  - {call: {ls: {path: .}}, times: 3}
steps:
  - prompt: Write a file.
expect:
  - ToolFinished: {status: success}
  - ToolFinished: {status: success}
  - LoopWarning: {tools: [ls], repeats: 3}
  - ToolFinished: {status: error, result: Not run...repeated...}
  - Finished: {outcome: halted, reason: repeated_action, summary: ...ls...3 times...lack a tool...}
