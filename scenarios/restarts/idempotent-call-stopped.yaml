# An idempotent call that is stopped before it runs again is not reported as never run.
loopl: 1
tools:
  sync: {idempotent: true, takes: 10}
model:
  - call: sync
steps:
  - prompt: Go.
  - crash: {at: 1}
  - restart
  - stop
expect:
  - ToolRan: sync
  - ToolFinished: {name: sync, status: error, result: ...may or may not have run.}
  - Finished: {reason: cancelled}
