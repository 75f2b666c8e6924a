# A stop ends the wait, and an approval that comes afterwards runs nothing.
loopl: 1
tools:
  send: {needs_approval: true}
model: [call: send]
steps: [prompt: Send it., stop, decide: true]
watch: ToolRan
expect:
  - Finished: {reason: cancelled}
  - Decided: expired
