# A child that keeps dying stops the supervisor, but every run has its terminal event first.
loopl: 1
config: {limits: {max_restarts: 1}}
model:
  - {takes: 60}
steps:
  - prompt: First
  - prompt: Second
  - kill: ToolPool
  - kill: ToolPool
expect:
  - ForceStop: {run: r1, outcome: failed, summary: ...ToolPool died...}
  - ForceStop: {run: r2, outcome: failed}
