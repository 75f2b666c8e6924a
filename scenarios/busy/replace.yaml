# A replacing prompt cancels the run, and then runs.
loopl: 1
model:
  - {say: Paris is, takes: 5}
  - Rome is in Italy.
steps:
  - prompt: Tell me about Paris.
  - prompt: {text: I meant Rome., if_busy: replace, at: 1}
expect:
  - Finished: {run: r1, reason: cancelled, text: Paris is, at: 1}
  - Finished: {run: r2, outcome: answered, at: 1}
