# A stop with a run id touches only that run, whether it is queued or under way.
loopl: 1
model:
  - {say: One, takes: 5}
  - Three.
steps:
  - prompt: First
  - prompt: Second
  - prompt: Third
  - stop: {run_id: r2, at: 1}
  - stop: {run_id: r1, at: 2}
expect:
  - Finished: {run: r2, reason: cancelled, messages: [], at: 1}
  - Finished: {run: r1, reason: cancelled, at: 2}
  - Finished: {run: r3, outcome: answered, text: Three.}
