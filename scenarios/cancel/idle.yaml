# A stop with nothing to stop does nothing, and does not linger for the next prompt.
loopl: 1
model: [Hello.]
steps:
  - stop
  - stop: {run_id: unknown}
  - prompt: Hi
expect:
  - Finished: answered
