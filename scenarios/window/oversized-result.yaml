# A result too large for the window keeps its head and tail there. The history has all of it.
loopl: 1
context_length: 150
tools:
  read: >-
    HEAD. This one result is more than the whole window can hold, so there are no older turns whose
    loss would make room for it. Its start often says what it is, and its end often says how things
    turned out, so those are the parts that the model gets to see. What lies between them is replaced
    by a note of how much is missing, which lets the model ask for it in smaller pieces. TAIL.
model: [call: read, Done.]
steps:
  - prompt: Read it.
  - get_messages: {history: true}
expect:
  - ModelCalled
  - ContextReduced
  - ModelCalled: [{user: Read it.}, {call: [read]}, {results: [HEAD...left out...TAIL.]}]
  - Finished: answered
  - Messages: [..., ..., {results: [HEAD...so those are the parts...TAIL.]}, ...]
