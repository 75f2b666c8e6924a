# A prompt that will not wait is refused, and leaves no mark.
loopl: 1
model:
  - {say: One., takes: 5}
steps:
  - prompt: First
  - prompt: {text: Second, if_busy: reject}
  - get_messages: {history: true, at: 6}
expect:
  - ForceStop: {run: r2, outcome: failed, reason: busy, at: 0}
  - Finished: {run: r1, outcome: answered}
  - Messages: [{user: First}, {assistant: One.}]
