# A reply with no text and no call is asked for again, once. Then the run halts.
loopl: 1
tools: {look: seen}
model:
  - {think: Hm.}
  - call: look
  - " "
  - {think: Well.}
steps:
  - prompt: Hi
expect:
  - Finished:
      outcome: halted
      reason: no_answer
      cycle_count: 4
      messages: [user: Hi, call: [look], results: [seen]]
