# By default a prompt waits its turn, and then sees what came before. Other conversations do not wait.
loopl: 1
model:
  - {conversation: default, say: One., takes: 5}
  - {conversation: default, say: Two., takes: 5}
  - {conversation: other, say: Three., takes: 1}
steps:
  - prompt: First
  - prompt: Second
  - prompt: {text: Third, conversation: other}
  - get_runs: default
expect:
  - ModelCalled: [{user: First}]
  - ModelCalled: [{user: Third}]
  - Runs: [r1: running, r2: queued]
  - Finished: {run: r3, text: Three., at: 1}
  - Finished: {run: r1, text: One., at: 5}
  - ModelCalled: [{user: First}, {assistant: One.}, {user: Second}]
  - Finished: {run: r2, text: Two., at: 10}
