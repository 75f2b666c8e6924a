# A reply with no call ends the run. This is all that happens, states included.
loopl: 1
model:
  - {think: They want a greeting., say: ["Hello", " there."]}
steps:
  - prompt: Hi
watch: all
expect:
  - Accepted
  - MessageAdded: {user: Hi}
  - CycleStarted: 1
  - State: CallingModel
  - ModelCalled: [{user: Hi}]
  - Reasoning: They want a greeting.
  - Text: Hello
  - Text: " there."
  - ModelResponded: end_turn
  - MessageAdded: {assistant: Hello there.}
  - State: Idle
  - Finished: {outcome: answered, reason: null, stop_reason: end_turn, text: Hello there.}
