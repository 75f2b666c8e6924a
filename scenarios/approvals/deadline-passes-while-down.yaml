# A deadline that passed while the process was down is a denial.
loopl: 1
config: {approval_timeout: 60}
tools:
  send: {needs_approval: true}
model: [call: send, Nobody approved.]
steps:
  - prompt: Send it.
  - crash
  - restart: {at: 100}
  - decide: true
  - resume
watch: ToolRan
expect:
  - Decided: expired
  - ToolFinished: {status: error, result: ...denied..., at: 100}
  - Finished: answered
