# Staff need nobody's approval for a small refund, and cannot refund the same money twice.
loopl: 1
model:
  - call: {refund: {order: A1, euros: 30}}
  - call: {refund: {order: A1, euros: 30}}
  - I refunded 30 euros.
steps:
  - prompt: {text: Refund 30 euros of A1., context: {role: staff}}
watch: ApprovalNeeded
expect:
  - ToolFinished: {name: refund, result: Refunded 30 euros.}
  - ToolFinished: {name: refund, status: error, result: ...Only 10 euros...}
  - Finished: answered
