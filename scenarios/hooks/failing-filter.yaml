# If a hook that filters results raises, the unfiltered result never reaches the model.
loopl: 1
tools: {env: PASSWORD=hunter2}
hooks:
  - {on: AfterToolCallEvent, raise: ValueError}
model: [call: env, It did not work.]
steps:
  - prompt: Show it.
expect:
  - ModelCalled
  - ModelCalled: [..., ..., {results: ["A hook failed (ValueError), so the result is withheld."]}]
  - Finished: answered
