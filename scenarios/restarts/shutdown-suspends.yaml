# A shutdown leaves what a crash would, but tells each caller first.
loopl: 1
model:
  - {say: Lost words, takes: 10}
  - Hello.
steps:
  - prompt: Hi
  - shutdown: {at: 1}
  - restart
  - resume
expect:
  - Finished: {run: r1, outcome: halted, reason: shutdown, summary: ...Resume..., at: 1}
  - Done: Shutdown
  - Runs: [r1: suspended]
  - Finished: {run: r1, outcome: answered, messages: [{user: Hi}, {assistant: Hello.}]}
