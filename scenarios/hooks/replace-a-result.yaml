# The model and the events get only what the hook leaves of a result.
loopl: 1
tools: {env: PASSWORD=hunter2}
hooks:
  - {on: AfterToolCallEvent, set: {result: PASSWORD=***}}
model: [call: env, Done.]
steps:
  - prompt: Show it.
expect:
  - ModelCalled
  - ToolFinished: {result: PASSWORD=***}
  - ModelCalled: [..., ..., {results: [PASSWORD=***]}]
  - Finished: answered
