# At its timeout an async tool is cancelled and a sync one abandoned. Late results are dropped.
loopl: 1
config: {tool_timeout: 10}
tools:
  fetch: {returns: late, takes: 60, async: true, timeout: 2}
  hang: {returns: late, takes: 60}
model:
  - call: [fetch, hang]
  - Both timed out.
steps:
  - prompt: Go.
  - get_status: {at: 11}
  - get_status: {at: 61}
expect:
  - ToolFinished: {name: fetch, status: error, result: ...timed out...cancelled..., at: 2}
  - ToolFinished: {name: hang, status: error, result: ...timed out...may still be running..., at: 10}
  - Finished: {outcome: answered, at: 10}
  - Status: {abandoned_threads: 1}
  - Status: {abandoned_threads: 0}
