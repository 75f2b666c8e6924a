# One reply gets at most half of the tool threads, so that it cannot starve other conversations.
loopl: 1
config: {limits: {threads: 4}}
tools:
  work: {takes: 5}
model:
  - call: [work: {n: 1}, work: {n: 2}, work: {n: 3}]
  - Done.
steps:
  - prompt: Go.
expect:
  - ToolRan: {call: c1, at: 0}
  - ToolRan: {call: c2, at: 0}
  - ToolRan: {call: c3, at: 5}
  - Finished: {outcome: answered, at: 10}
