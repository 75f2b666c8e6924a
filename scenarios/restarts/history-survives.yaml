# A conversation goes on after a restart, and an answer that was missed can be looked up.
loopl: 1
model: [Hello Ann., Your name is Ann.]
steps:
  - prompt: I am Ann.
  - crash
  - restart
  - get_runs
  - resume
  - prompt: Who am I?
expect:
  - ModelCalled
  - Finished
  - Runs: [r1: answered]
  - Runs: []
  - ModelCalled: [{user: I am Ann.}, {assistant: Hello Ann.}, {user: "Who am I?"}]
  - Finished: answered
