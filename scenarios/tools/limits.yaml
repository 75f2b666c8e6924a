# Calls past the limit for one reply do not run, and an oversized result keeps its head and tail.
loopl: 1
config: {tool_executor: sequential, limits: {max_calls_per_reply: 1, max_result_chars: 100}}
tools:
  read: >-
    HEAD of a file that goes on for a good deal longer than the hundred characters which this
    supervisor allows a result to have, and so loses its middle, but not its TAIL
model:
  - call: [read, read: {page: 2}]
  - Done.
steps:
  - prompt: Read it.
expect:
  - ToolFinished: {call: c2, status: error, result: ...at most 1...}
  - ToolRan: {call: c1}
  - ToolFinished: {call: c1, status: success, result: HEAD...left out...TAIL}
  - Finished: answered
