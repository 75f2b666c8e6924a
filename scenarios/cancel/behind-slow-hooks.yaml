# After a stop, one timeout is all the time that a slow hook gets.
loopl: 1
tools: {wait: {takes: 1000, timeout: 2000}}
hooks:
  - {on: AfterToolCallEvent, takes: 30}
model: [call: [wait: {n: 1}, wait: {n: 2}, wait: {n: 3}, wait: {n: 4}, wait: {n: 5}]]
steps:
  - prompt: Go.
  - stop: {at: 1}
expect:
  - Finished: {reason: cancelled, at: 61}
