# A stop takes effect while the window is being cut, and leaves it as it was.
loopl: 1
model: [An old answer., raise: ContextWindowOverflowError]
steps:
  - prompt: An old question.
  - prompt: A new question.
  - stop: {on: {State: ReducingContext}}
  - get_messages
watch: ContextReduced
expect:
  - Finished: answered
  - Finished: {outcome: halted, reason: cancelled}
  - Messages: [{user: An old question.}, {assistant: An old answer.}, {user: A new question.}]
