# A child's gated call waits for the same kind of decision, and runs with the parent's context.
loopl: 1
tools:
  assistant:
    agent: {tools: {send: {needs_approval: true}}}
model:
  - call: {assistant: {task: Send both.}}
  - call: [send: {n: 1}, send: {n: 2}]
  - I sent one.
  - One was sent.
steps:
  - prompt: {text: Go., context: {user: ann}}
  - decide: {allow: true, at: 10}
  - decide: false
expect:
  - ApprovalNeeded: {input: {n: 1}, parent: default}
  - ApprovalNeeded: {input: {n: 2}, parent: default}
  - ToolRan: {input: {n: 1}, context: {user: ann}, at: 10}
  - Finished: {parent: default}
  - Finished: {text: One was sent.}
