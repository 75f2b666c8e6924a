# A stop with no run id ends the run and the queue, each with its own terminal event.
loopl: 1
model:
  - {say: One, takes: 5}
steps: [prompt: First, prompt: Second, stop]
expect:
  - Finished: {run: r2, outcome: halted, reason: cancelled}
  - Finished: {run: r1, outcome: halted, reason: cancelled}
