# A prompt that will not wait is refused, and the call that was approved still runs.
loopl: 1
tools: {pay: {needs_approval: true}}
model: [call: pay, Paid.]
steps:
  - prompt: Pay.
  - restart: {on: ApprovalNeeded}
  - decide: true
  - prompt: {text: Hi, if_busy: reject}
  - resume: {at: 10}
expect:
  - Finished: {run: r1, reason: shutdown}
  - Decided: applied
  - ForceStop: {run: r2, reason: busy}
  - ToolRan: {name: pay, at: 10}
  - Finished: {run: r1, text: Paid.}
