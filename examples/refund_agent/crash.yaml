# The process is killed while a large refund waits. It is approved after the restart, and paid once.
loopl: 1
model:
  - call: {refund: {order: B2, euros: 500}}
  - I refunded 500 euros.
steps:
  - prompt: {text: Refund B2., context: {role: staff}}
  - crash: {on: ApprovalNeeded}
  - restart
  - decide: true
  - resume
expect:
  - ToolRan: {name: refund, input: {order: B2, euros: 500}}
  - Finished: {outcome: answered, text: I refunded 500 euros.}
