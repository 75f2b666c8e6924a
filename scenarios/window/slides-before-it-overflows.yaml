# A long run is cut before the model has to refuse it. The task stays, and so does each call's result.
loopl: 1
context_length: 400
system_prompt: Be brief.
config: {loop_detector: null}
tools:
  read: A page of the book, with about a hundred characters on it, which is enough to fill a small window.
model:
  - {call: read, times: 6}
  - Done.
steps:
  - prompt: Read the book.
  - get_messages
expect:
  - ContextPressure: {context_length: 400}
  - ContextReduced
  - Finished: {outcome: answered, tool_calls: 6}
  - Messages:
      - user: Read the book.
      - call: [read]
      - results: [A page...]
      - call: [read]
      - results: [A page...]
      - assistant: Done.
