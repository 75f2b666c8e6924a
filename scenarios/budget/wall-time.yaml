# max_wall_time cuts a tool or a model call that is under way.
loopl: 1
config: {budget: {max_wall_time: 10}}
tools:
  build: {takes: 60}
model:
  - {call: build, takes: 4}
  - {say: Let me think, takes: 60}
steps:
  - prompt: Build.
  - prompt: {text: Think., at: 100}
expect:
  - ToolFinished: {status: error, result: ...budget..., at: 10}
  - Finished: {outcome: halted, reason: budget, summary: ...max_wall_time..., at: 10}
  - Finished: {outcome: halted, reason: budget, text: Let me think, at: 110}
