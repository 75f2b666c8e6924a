# A suspended conversation is busy. A new prompt wakes its runs and waits its turn.
loopl: 1
model: [{prefill: 60}, One., Two., Three.]
steps:
  - prompt: First.
  - prompt: Second.
  - crash: {at: 1}
  - restart
  - get_status: {at: 100}
  - prompt: Third.
  - get_status
expect:
  - Status: {running: 0, dormant: 2}
  - Finished: {run: r1, text: One.}
  - Finished: {run: r2, text: Two.}
  - Finished: {run: r3, text: Three.}
  - Status: {dormant: 0}
