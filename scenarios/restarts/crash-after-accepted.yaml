# An accepted prompt survives, queued or under way. Nothing runs until Resume.
loopl: 1
model:
  - {say: Lost words, takes: 10}
  - One.
  - Two.
steps:
  - prompt: First
  - prompt: Second
  - crash: {on: {Accepted: r2}}
  - restart
  - get_runs
  - resume: {at: 100}
expect:
  - ModelCalled: {at: 0}
  - Runs: [r1: suspended, r2: suspended]
  - Runs: [r1: suspended, r2: suspended]
  - ModelCalled: {messages: [{user: First}], at: 100}
  - Finished: {run: r1, text: One.}
  - ModelCalled: [{user: First}, {assistant: One.}, {user: Second}]
  - Finished: {run: r2, text: Two.}
