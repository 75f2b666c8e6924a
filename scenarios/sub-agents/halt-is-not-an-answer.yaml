# A sub-agent is guarded, and its parent can tell that it gave up.
loopl: 1
tools:
  research:
    agent: {tools: {search: nothing}}
model:
  - call: {research: {task: Find it.}}
  - {call: search, times: 3}
  - It could not be found.
steps:
  - prompt: Go.
expect:
  - Finished: {parent: default, outcome: halted, reason: repeated_action}
  - Finished: {outcome: answered, messages: [..., ..., {results: [...halted...repeated_action...]}, ...]}
