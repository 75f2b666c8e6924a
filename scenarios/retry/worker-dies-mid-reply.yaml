# A dead worker is retried. What it had streamed is declared void, and is not stored.
loopl: 1
model:
  - {say: The answ, raise: ModelCrashedError}
  - The answer is 4.
steps:
  - prompt: Hi
expect:
  - State: CallingModel
  - Text: The answ
  - Discarded
  - Throttle: 4
  - State: BackingOff
  - State: {state: CallingModel, at: 4}
  - Text: The answer is 4.
  - State: Idle
  - Finished: {messages: [{user: Hi}, {assistant: The answer is 4.}]}
