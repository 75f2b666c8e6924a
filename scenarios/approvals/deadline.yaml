# No answer by the deadline is a denial.
loopl: 1
config: {approval_timeout: 60}
tools:
  send: {needs_approval: true}
model: [call: send, Nobody approved.]
steps:
  - prompt: Send it.
  - decide: {allow: true, at: 61}
watch: ToolRan
expect:
  - ToolFinished: {status: error, result: ...denied..., at: 60}
  - Finished: answered
  - Decided: expired
