# A large refund that nobody approves is denied after an hour, which replays in milliseconds.
loopl: 1
model:
  - call: {refund: {order: B2, euros: 500}}
  - Nobody approved it.
steps:
  - prompt: {text: Refund B2., context: {role: staff}}
watch: ToolRan
expect:
  - ApprovalNeeded: refund
  - ToolFinished: {status: error, at: 3600}
  - Finished: answered
