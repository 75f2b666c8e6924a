# A hook that hangs costs a reply two timeouts, however many calls it has.
loopl: 1
tools: {a: ok, b: ok, c: ok, d: ok, e: ok}
hooks:
  - {on: BeforeToolCallEvent, takes: 1000}
model: [call: [a, b, c, d, e], None ran.]
steps:
  - prompt: Go.
watch: ToolRan
expect:
  - Finished: {outcome: answered, at: 120}
