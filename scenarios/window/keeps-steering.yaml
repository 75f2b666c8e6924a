# A cut keeps the latest prompt together with what steered it.
loopl: 1
tools:
  read: {returns: A page that takes up some room., takes: 1}
model:
  - call: {read: {page: 1}}
  - call: {read: {page: 2}}
  - raise: ContextWindowOverflowError
  - Done.
steps:
  - prompt: Read the book.
  - prompt: {text: Only the even pages., if_busy: steer}
  - get_messages: {at: 10}
expect:
  - Finished: {run: r1}
  - Finished: {run: r2, joined: r1}
  - Messages:
      - user: Read the book.
      - user: Only the even pages.
      - call: [read]
      - results: [A page...]
      - assistant: Done.
