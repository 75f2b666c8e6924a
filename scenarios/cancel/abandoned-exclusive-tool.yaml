# An abandoned exclusive tool keeps its lock until it really returns.
loopl: 1
tools:
  camera: {takes: 10, exclusive: true}
model:
  - {call: camera, times: 2}
  - Done.
steps:
  - prompt: Look.
  - stop: {at: 1}
  - prompt: Look again.
expect:
  - ToolRan: {at: 0}
  - Finished: {reason: cancelled, at: 1}
  - ToolRan: {at: 10}
  - Finished: {outcome: answered, at: 20}
