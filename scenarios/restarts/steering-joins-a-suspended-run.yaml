# A steering prompt wakes a suspended run and goes with it.
loopl: 1
model: [{prefill: 60}, Hallo.]
steps:
  - prompt: Greet me.
  - crash: {at: 1}
  - restart
  - prompt: {text: In German., if_busy: steer}
expect:
  - ModelCalled: [user: Greet me.]
  - ModelCalled: [user: Greet me., user: In German.]
  - Finished: {run: r1, text: Hallo.}
  - Finished: {run: r2, joined: r1}
