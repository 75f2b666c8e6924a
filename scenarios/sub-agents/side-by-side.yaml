# Children of one reply work at once, and a timeout stops only its own.
loopl: 1
tools:
  research: {agent: {}, timeout: 30}
model:
  - call: [research: {task: Slow one.}, research: {task: Quick one.}]
  - {conversation: research/1, say: Still going, takes: 100}
  - {conversation: research/2, say: Found it., takes: 5}
  - One of two.
steps:
  - prompt: Go.
expect:
  - Finished: {conversation: research/2, outcome: answered, at: 5}
  - Finished: {conversation: research/1, reason: cancelled, at: 30}
  - Finished: {messages: [..., ..., {results: [...timed out..., Found it.]}, ...], at: 30}
