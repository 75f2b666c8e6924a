# The hooks hear of the results that close a suspended run. The run behind it stays suspended.
loopl: 1
tools: {pay: {takes: 10}}
hooks:
  - {on: MessageAddedEvent}
model: [call: pay]
steps:
  - prompt: {text: Pay., run_id: first}
  - prompt: {text: Then tell me., run_id: second}
  - crash: {at: 1}
  - restart
  - stop: {run_id: first, at: 5}
  - get_runs
  - get_status
expect:
  - HookRan: {run: first, at: 0}
  - HookRan: {run: first, at: 0}
  - HookRan: {run: first, at: 5}
  - Finished: {run: first, reason: cancelled}
  - Runs: [first: halted, second: suspended]
  - Status: {dormant: 1}
