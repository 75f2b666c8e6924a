# When the model says that a request is too long, the oldest turns go and it is asked again.
# The store keeps everything.
loopl: 1
model:
  - "An old answer, long enough to be worth dropping from a window that has no room left."
  - raise: ContextWindowOverflowError
  - A new answer.
steps:
  - prompt: An old question.
  - prompt: A new question.
  - get_messages
  - get_messages: {history: true}
watch: Throttle
expect:
  - State: CallingModel
  - State: Idle
  - Finished: answered
  - State: CallingModel
  - State: ReducingContext
  - ContextReduced
  - State: CallingModel
  - State: Idle
  - Finished: {outcome: answered, cycle_count: 1}
  - Messages: [{user: A new question.}, {assistant: A new answer.}]
  - Messages: [{user: An old question.}, ..., {user: A new question.}, {assistant: A new answer.}]
