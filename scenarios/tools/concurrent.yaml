# The calls of one reply run at once. Their results go back in one message, in the order asked.
loopl: 1
tools:
  slow: {returns: first, takes: 5}
  quick: {returns: second, takes: 1}
model:
  - call: [slow, quick]
  - Done.
steps:
  - prompt: Go.
expect:
  - ToolStarted: {name: slow, at: 0}
  - ToolStarted: {name: quick, at: 0}
  - ToolFinished: {name: quick, at: 1}
  - ToolFinished: {name: slow, at: 5}
  - Finished: {at: 5, messages: [..., {call: [slow, quick]}, {results: [first, second]}, ...]}
