# The partial text is kept, and the next prompt goes on from a whole history.
loopl: 1
model:
  - say: ["Once upon", " a time"]
  - The end.
steps:
  - prompt: Tell a story.
  - stop: {on: Text}
  - prompt: Finish it.
expect:
  - State: CallingModel
  - ModelCalled
  - State: Cancelling
  - State: Idle
  - Finished: {outcome: halted, reason: cancelled, stop_reason: cancelled, text: Once upon}
  - State: CallingModel
  - ModelCalled: [{user: Tell a story.}, {assistant: Once upon}, {user: Finish it.}]
  - State: Idle
  - Finished: answered
