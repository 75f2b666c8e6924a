# A stop sequence ends the run as a finished turn does.
loopl: 1
model:
  - {say: "One, two", stop_reason: stop_sequence}
steps:
  - prompt: Count.
expect:
  - Finished: {outcome: answered, stop_reason: stop_sequence, text: "One, two"}
